// Warpgroup products: gathering their operands, and ordering them.
#include "cluster.h"
#include "descriptor.h"
#include "numbers.h"
#include "product.h"

namespace jax_mma::emulator {
namespace {

constexpr uint32_t kWgmmaM = 64;
constexpr uint32_t kRowBytes = 32;  // of A, in every wgmma

void check_immediates(const Wgmma::Uniform& wgmma) {
  const auto is_flag = [](int value) { return value == 0 || value == 1; };
  require(is_flag(wgmma.scale_d), "scale-d must be 0 or 1");
  require(std::abs(wgmma.scale_a) == 1 && std::abs(wgmma.scale_b) == 1,
          "the scales of A and B must be 1 or -1");
  require(is_flag(wgmma.transpose_a) && is_flag(wgmma.transpose_b),
          "the transpose flags must be 0 or 1");
  require(bytes_of(wgmma.a_type) == 1 ? wgmma.selector == 0 : is_flag(wgmma.selector),
          "sparsity selector ", wgmma.selector, " is out of range for this type");
}

// With the type fixed and the conversions inlined, these loops vectorise.
template <Type kSum>
[[gnu::flatten]] void accumulate(Product& product, uint32_t* sums) {
  const size_t count = product.m * product.n;
  product.d_type = kSum;
  for (size_t i = 0; i < count; ++i) product.d[i] = read_element(kSum, sums, i);
  product.accumulate();
  for (size_t i = 0; i < count; ++i) write_element(kSum, sums, i, product.d[i]);
}

// One wgmma, at which all threads of a warpgroup have arrived.
class Issue {
 public:
  explicit Issue(Thread& thread)
      : block_(thread.block),
        warpgroup_(thread.warp.warpgroup),
        threads_(&thread - thread.index % kWarpgroupThreads),
        wgmma_(operands(0).uniform),
        group_(thread.warp.products.open_group()),
        common_past_(thread.warp.past) {}

  void execute() {
    check_immediates(wgmma_);
    join_warps();
    Product& product = Product::scratch();
    product.arithmetic = is_fp8(wgmma_.a_type) ? Arithmetic::narrow : Arithmetic::toward_zero;
    product.a_type = wgmma_.a_type;
    product.m = kWgmmaM;
    product.n = wgmma_.n;
    product.depth = kRowBytes / bytes_of(wgmma_.a_type);
    read_a(product);
    read_metadata(product);
    read_shared(wgmma_.b_descriptor, wgmma_.b_type, !wgmma_.transpose_b,
                {product.b, wgmma_.n, product.depth * (wgmma_.sparse ? 2 : 1), 1, wgmma_.n});
    uint32_t* sums = accumulator().issue(group_.time, wgmma_.scale_d);
    (is_integer(wgmma_.a_type) ? accumulate<Type::s32> : accumulate<Type::f32>)(product, sums);
  }

 private:
  // Where to decode an operand to. `mn` runs along m for A, and along n for B.
  struct Matrix {
    double* values;
    uint32_t mn_extent, k_extent, mn_stride, k_stride;
  };

  const Wgmma& operands(uint32_t thread) const { return threads_[thread].operands_as<Wgmma>(); }

  // Any of the warps may read the operands, and none can finish before all have begun.
  void join_warps() {
    for (uint32_t thread = 0; thread < kWarpgroupThreads; ++thread) {
      require(operands(thread).uniform == wgmma_, "threads 0 and ", thread,
              " of the warpgroup pass different descriptors, or execute different wgmma");
      if (thread % kWarpThreads) continue;
      Warp& warp = threads_[thread].warp;
      require(warp.has_fenced_products, "wgmma_fence is missing before the first wgmma");
      require(warp.products.open_group() == group_,
              "the warps of a warpgroup have committed different numbers of groups");
      common_past_.intersect(warp.past);
      warp.publish(warpgroup_.before_products[group_.time]);
    }
  }

  [[gnu::flatten]] void read_shared(uint64_t bits, Type type, bool k_major,
                                    const Matrix& matrix) const {
    const uint32_t lines = k_major ? matrix.mn_extent : matrix.k_extent;
    const uint32_t line_bytes = (k_major ? matrix.k_extent : matrix.mn_extent) * bytes_of(type);
    const uint32_t line_stride = k_major ? matrix.mn_stride : matrix.k_stride;
    const uint32_t stride = k_major ? matrix.k_stride : matrix.mn_stride;
    const uint32_t per_chunk = kChunkBytes / bytes_of(type);
    const Descriptor descriptor(bits, k_major, line_bytes);
    for (uint32_t line = 0; line < lines; ++line) {
      double* values = matrix.values + line * line_stride;
      for (uint32_t byte = 0; byte < line_bytes; byte += kChunkBytes) {
        const uint8_t* chunk = block_.shared_memory.access(
            descriptor.offset(line, byte), kChunkBytes, {&kWgmmaRead, group_}, common_past_);
        for (uint32_t i = 0; i < per_chunk; ++i, values += stride) {
          *values = read_element(type, chunk, i);
        }
      }
    }
  }

  void read_a(Product& product) const {
    const Type type = wgmma_.a_type;
    if (wgmma_.a_in_registers) {
      for (uint32_t thread = 0; thread < kWarpgroupThreads; ++thread) {
        for (uint32_t i = 0; i < sizeof(Wgmma::a) / bytes_of(type); ++i) {
          const auto [row, column] = a_position(type, thread, i);
          product.a[row * product.depth + column] = read_element(type, operands(thread).a, i);
        }
      }
    } else {
      read_shared(wgmma_.a_descriptor, type, !wgmma_.transpose_a,
                  {product.a, kWgmmaM, product.depth, product.depth, 1});
    }
    if (wgmma_.scale_a == wgmma_.scale_b) return;
    for (double& value : product.a) value = -value;
  }

  void read_metadata(Product& product) const {
    if (!wgmma_.sparse) return product.face_densely(kWgmmaM);
    const Type type = wgmma_.a_type;
    for (uint32_t thread = 0; thread < kWarpgroupThreads; ++thread) {
      if (!supplies_metadata(type, thread, wgmma_.selector)) continue;
      const uint32_t metadata = operands(thread).metadata;
      for (uint32_t nibble = 0; nibble < 8; ++nibble) {
        const uint32_t code = metadata >> 4 * nibble & 0xF;
        require(is_legal_nibble(type, code, /*ordered=*/false), "nibble ", nibble, " of metadata ",
                Hex{metadata}, " in thread ", threads_[thread].index, " is illegal");
        const auto [row, group] = metadata_position(type, thread, nibble);
        product.face_sparsely(row, group, code);
      }
    }
  }

  Accumulator& accumulator() const {
    Accumulator::Registers registers;
    for (uint32_t thread = 0; thread < kWarpgroupThreads; ++thread) {
      registers[thread] = static_cast<uint32_t*>(operands(thread).d);
    }
    Accumulator* known = nullptr;
    for (Accumulator& accumulator : warpgroup_.accumulators) {
      if (accumulator.is(registers, wgmma_.n)) {
        known = &accumulator;
      } else {
        require(!accumulator.overlaps_in_flight(registers, wgmma_.n),
                "wgmma uses part of an accumulator that is in flight in another shape");
      }
    }
    return known ? *known : warpgroup_.accumulators.emplace_back(registers, wgmma_.n);
  }

  Block& block_;
  Warpgroup& warpgroup_;
  Thread* threads_;
  const Wgmma::Uniform& wgmma_;
  Event group_;
  Clock common_past_;
};

}  // namespace

void wgmma(const Wgmma& operands) {
  Thread& thread = this_thread();
  thread.operands = &operands;
  thread.warp.warpgroup.meeting.attend({"wgmma.mma_async"}, kWarpgroupThreads,
                                       [&] { Issue(thread).execute(); });
}

void wgmma_fence() {
  Warp& warp = this_thread().warp;
  warp.execute({"wgmma.fence"}, [&] {
    warp.has_fenced_products = true;
    for (Accumulator& accumulator : warp.warpgroup.accumulators) {
      accumulator.fence(warp.index % kWarpgroupWarps);
    }
  });
}

void wgmma_commit() {
  Warp& warp = this_thread().warp;
  warp.execute({"wgmma.commit_group"}, [&] { ++warp.products.committed; });
}

void wgmma_wait(unsigned pending) {
  Warp& warp = this_thread().warp;
  warp.execute({"wgmma.wait_group", pending}, [&] {
    const Event completed = warp.products.completed(pending);
    warp.past.add(completed);
    const auto& groups = warp.warpgroup.before_products;
    if (const auto next = groups.upper_bound(completed.time); next != groups.begin()) {
      warp.past.add(std::prev(next)->second);
    }
    for (Accumulator& accumulator : warp.warpgroup.accumulators) {
      accumulator.retire(warp.index % kWarpgroupWarps, completed.time);
    }
  });
}

}  // namespace jax_mma::emulator
