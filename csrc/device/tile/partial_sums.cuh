// Split-K inside a cluster: blocks add up each other's sums straight from shared memory. It needs
// no scratch buffer and no atomics, and the order of the additions is fixed.
#pragma once

#include "arch/cluster.cuh"
#include "tile/schedule.cuh"

namespace jax_mma {

// One thread's view of the kThreads accumulators that a block has published.
template <uint32_t kThreads>
class PartialSums {
 public:
  JAX_MMA_DEVICE PartialSums(arch::SharedAddress memory, uint32_t thread)
      : memory_(memory + thread * uint32_t{sizeof(arch::Words4)}) {}

  // Stores `sums` as this thread's values from `first` on.
  template <class Sum, uint32_t kCount>
  JAX_MMA_DEVICE void publish(const Sum (&sums)[kCount], uint32_t first) const {
#pragma unroll
    for (uint32_t i = 0; i < kCount; i += 4) {
      arch::Words4 words;
#pragma unroll
      for (uint32_t j = 0; j < 4; ++j) words.word[j] = arch::bit_cast<uint32_t>(sums[i + j]);
      arch::store_shared(memory_ + offset(first + i), words);
    }
  }

  // Sets `totals` to the sum, over all splits, of this thread's values from `first` on.
  template <class Sum, uint32_t kCount>
  JAX_MMA_DEVICE void gather(Sum (&totals)[kCount], uint32_t first, const Schedule& schedule,
                             Seat seat) const {
    // A remote load takes hundreds of cycles, so keep at least four in flight.
    constexpr uint32_t kSplitsAtOnce = kCount < 16 ? 16 / kCount : 1;
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) totals[i] = 0;
#pragma unroll kSplitsAtOnce
    for (seat.split = 0; seat.split < schedule.splits; ++seat.split) {
      const arch::SharedAddress remote = arch::in_block(memory_, schedule.rank(seat));
#pragma unroll
      for (uint32_t i = 0; i < kCount; i += 4) {
        const arch::Words4 words = arch::load_from_cluster(remote + offset(first + i));
#pragma unroll
        for (uint32_t j = 0; j < 4; ++j) totals[i + j] += arch::bit_cast<Sum>(words.word[j]);
      }
    }
  }

 private:
  // Threads are interleaved in pieces of four values, so that a warp's access has no bank conflict.
  static JAX_MMA_DEVICE uint32_t offset(uint32_t value) { return value * kThreads * 4; }

  arch::SharedAddress memory_;
};

}  // namespace jax_mma
