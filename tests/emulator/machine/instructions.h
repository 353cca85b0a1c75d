// All that a kernel sees of the machine. Each instruction acts for the GPU thread that calls it.
//
// Every kernel compiles this file, so it includes nothing.
#pragma once

#pragma GCC visibility push(default)

namespace jax_mma::emulator {

// What a kernel's shared object exports under the kernel's name.
struct Kernel {
  void (*run)(const void* parameter);
  unsigned parameter_bytes;
  unsigned max_threads, blocks_per_sm;  // the launch bounds
};

// threads.cc
unsigned thread_index();
unsigned block_index();
unsigned block_count();
unsigned cluster_rank();
unsigned warp_index();
bool elect_one();
void sync_warp();
void sync_threads(unsigned id, unsigned threads);
void sync_cluster();
void shrink_registers(unsigned registers);
void grow_registers(unsigned registers);

// memory.cc
unsigned shared_memory();
unsigned in_block(unsigned address, unsigned rank);
void load_shared(unsigned address, void* value, unsigned bytes);
void load_from_cluster(unsigned address, void* value, unsigned bytes);
void store_shared(unsigned address, const void* value, unsigned bytes);
void load_global(const void* address, void* value, unsigned bytes);
void store_global(void* address, const void* value, unsigned bytes);
void load_matrices(unsigned row, unsigned* fragments, unsigned count, bool transpose);
void store_matrices(unsigned row, unsigned* fragments, unsigned count, bool transpose);
void fence_async_proxy();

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
enum class Type { f16, bf16, tf32, e4m3, e5m2, s8, u8 };
float decode(Type type, unsigned bits);
// These two round to nearest even. Overflow gives infinity in f16 and bf16, and saturates in fp8.
unsigned encode(Type type, double value);
unsigned multiply_add(Type type, unsigned a, unsigned b, unsigned c);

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
