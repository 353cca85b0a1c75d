// All that a kernel sees of the machine. Each instruction acts for the GPU thread that calls it.
//
// Every kernel compiles this file, so it includes nothing.
#pragma once

#pragma GCC visibility push(default)

namespace jax_mma::emulator {

// The GPU for which a kernel was built.
struct Processor {
  const char* name;
  unsigned sm;  // 80 for sm_80, and 0 for AMD's
  unsigned warp_threads;
  unsigned shared_start, shared_bytes;  // of the dynamic shared memory that one block can have
};

// What a kernel's shared object exports under the kernel's name.
struct Kernel {
  Processor processor;
  void (*run)(const void* parameter);
  unsigned parameter_bytes;
  unsigned max_threads, ctas_per_sm;  // the launch bounds
};

// threads.cc
unsigned thread_index();
unsigned cta_index();
unsigned cta_count();
unsigned cluster_rank();
unsigned warp_index();
unsigned shuffle(unsigned value, unsigned from_lane);
unsigned first_lane_where(bool condition);
bool elect_one();
void sync_warp();
void sync_threads(unsigned id, unsigned threads);
void sync_cta();
void sync_cluster();
void sync_cluster_relaxed();
void fence_mbarrier_init();
void dealloc_registers(unsigned registers);
void alloc_registers(unsigned registers);

// memory.cc
unsigned smem_start();
unsigned map_to_cta(unsigned address, unsigned rank);
void load_smem(unsigned address, void* value, unsigned bytes);
void store_to_cluster(unsigned address, const void* value, unsigned bytes, unsigned barrier);
void store_smem(unsigned address, const void* value, unsigned bytes);
void load_global(const void* address, void* value, unsigned bytes);
void store_global(void* address, const void* value, unsigned bytes);
void load_matrices(unsigned row, unsigned* fragments, unsigned count, bool transpose);
void store_matrices(unsigned row, unsigned* fragments, unsigned count, bool transpose);
void fence_async_proxy();

// async_copy.cc
void copy_async(unsigned destination, const void* source, bool present);
void copy_async_commit();
void copy_async_wait(unsigned pending);

// mbarrier.cc
void mbarrier_init(unsigned barrier, unsigned arrivals);
void mbarrier_arrive_expecting(unsigned barrier, unsigned bytes);
void mbarrier_arrive(unsigned barrier);
void mbarrier_wait(unsigned barrier, unsigned parity);

// tma.cc
struct Coordinates {
  int column, line, matrix;
};
void prefetch_tensor_map(const void* map);
void tma_load(unsigned destination, const void* map, Coordinates origin, unsigned barrier);
void tma_load_multicast(unsigned destination, const void* map, Coordinates origin, unsigned barrier,
                        unsigned blocks);
void tma_store(const void* map, Coordinates origin, unsigned source);
void tma_store_commit();
void tma_store_wait_read(unsigned pending);

// numbers.cc
// clang-format off
enum class Type {
  f64, f32, tf32, f16, bf16, e4m3, e5m2, e4m3fnuz, e5m2fnuz, e2m3, e3m2, e2m1, s32, s8, u8
};
// clang-format on
double decode(Type type, unsigned long long bits);
// These two round to nearest even, in f16, bf16 or fp8. Overflow saturates only in fp8.
unsigned encode(Type type, double value);
unsigned multiply_add(Type type, unsigned a, unsigned b, unsigned c);

// mma.cc
enum class Family { mma, mma_quad_pairs, wmma, cdna, rdna4 };
enum class Arithmetic {
  toward_zero,  // in f32; other sums round to nearest
  narrow,       // cuts every term, and the sum, to 13 fraction bits
  nearest,
  nearest_flushed,  // subnormal inputs and results become zero
};
// A product by one warp: `blocks` independent ones of m by n by k, where k counts pruned elements.
struct MmaForm {
  Family family;
  unsigned m, n, k, blocks = 1;
  Type a_type, b_type, d_type;
  bool sparse = false;
  bool a_column_major = false, b_column_major = true;  // only wmma has a choice
  Arithmetic arithmetic = Arithmetic::toward_zero;

  bool operator==(const MmaForm&) const = default;
};
struct MmaModifiers {
  unsigned selector = 0;        // NVIDIA's
  unsigned cbsz = 0, abid = 0;  // AMD's
  unsigned a_scale_byte = 0, b_scale_byte = 0;

  bool operator==(const MmaModifiers&) const = default;
};
// One of the scale operands of an f8f6f4 instruction. clang drops the two if both are the constant
// 0, which is known here by being the literal that converts to a null pointer.
struct ScaleOperand {
  ScaleOperand(decltype(nullptr) = nullptr) {}
  template <class Word>
    requires(__is_same(Word, unsigned))
  ScaleOperand(Word word) : is_constant_zero(false), word(word) {}

  bool is_constant_zero = true;
  unsigned word = 0;
};
struct Mma {
  MmaForm form;
  MmaModifiers modifiers = {};
  const void *a, *b, *c;  // the lane's registers
  void* d;
  unsigned indices = 0;
  ScaleOperand a_scales = {}, b_scales = {};
};
void mma(const Mma& operands);
// For a modifier that is legal, but of which only the value 0 is emulated.
void require_zero(const char* modifier, int value);
// The type that a format of the f8f6f4 instructions stands for.
Type f8f6f4_type(unsigned format);

// wmma_memory.cc
enum class Operand { a, b, accumulator };
struct WmmaMatrix {
  Operand operand;
  unsigned rows, columns;
  Type type;
  bool column_major;
  unsigned address, stride;  // the stride counts elements

  bool operator==(const WmmaMatrix&) const = default;
};
void wmma_load(const WmmaMatrix& matrix, void* fragment);
void wmma_store(const WmmaMatrix& matrix, void* fragment);

// wgmma.cc
struct Wgmma {
  // What the threads of a warpgroup must agree on.
  struct Uniform {
    unsigned n;
    Type a_type, b_type;
    bool sparse, a_in_registers;
    unsigned long long a_descriptor = 0, b_descriptor;
    int selector = 0, scale_d, scale_a = 1, scale_b = 1, transpose_a = 0, transpose_b = 0;

    bool operator==(const Uniform&) const = default;
  } uniform;
  void* d;
  unsigned a[4] = {};
  unsigned metadata = 0;
};
void wgmma(const Wgmma& operands);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(unsigned pending);

}  // namespace jax_mma::emulator

#pragma GCC visibility pop
