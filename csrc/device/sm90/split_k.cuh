// Split-K inside a cluster. Each chunk of a tile has one owner among the splits. The others send
// their sums into the owner's smem, and it adds them up and writes the chunk. That needs no scratch
// buffer, no atomics and no fence, and the order of the additions is fixed.
#pragma once

#include "arch/cluster.cuh"
#include "arch/mbarrier.cuh"
#include "arch/warpgroup.cuh"
#include "common/schedule.cuh"

namespace jax_mma {

// A tile has kChunks chunks, and each thread of a warpgroup holds kValues sums of one. A thread
// reads only what the thread with its number in each other split has sent.
template <uint32_t kChunks, uint32_t kValues>
class SplitKReduction {
 public:
  // `inbox` and `barrier` are the same places in every CTA.
  JAX_MMA_DEVICE SplitKReduction(const Schedule& schedule, CtaCoord cta, arch::SmemAddress inbox,
                                 arch::SmemAddress barrier)
      : schedule_(schedule), cta_(cta), inbox_(inbox), barrier_(barrier) {}

  // One thread calls this, before fence_mbarrier_init.
  JAX_MMA_DEVICE void initialize() const {
    const uint32_t owned = schedule_.by_splits.quotient(kChunks + others() - cta_.split);
    arch::mbarrier_init(barrier_, 1);
    arch::mbarrier_arrive_expecting(barrier_, owned * others() * kChunkBytes);
  }

  JAX_MMA_DEVICE bool owns(uint32_t chunk) const { return owner_of(chunk) == cta_.split; }

  // `sum(i)` gives the thread's sum number i in a chunk that another split owns.
  template <class Sum>
  JAX_MMA_DEVICE void send(uint32_t chunk, Sum sum) const {
    const uint32_t owner = owner_of(chunk), rank = schedule_.rank({cta_.m, cta_.n, owner});
    const uint32_t sender = cta_.split - (cta_.split > owner);
    const arch::SmemAddress slot = arch::map_to_cta(slot_of(chunk, sender), rank);
#pragma unroll
    for (uint32_t i = 0; i < kValues; i += 4) {
      arch::Words4 words;
#pragma unroll
      for (uint32_t j = 0; j < 4; ++j) words.word[j] = arch::bit_cast<uint32_t>(sum(i + j));
      arch::store_to_cluster(slot + i * kValueBytes, words, arch::map_to_cta(barrier_, rank));
    }
  }

  JAX_MMA_DEVICE void wait_until_received() const { arch::mbarrier_wait(barrier_, 0); }

  // Adds the other splits' sums of an owned chunk, from number `first` on, to `sums`.
  template <class Accumulator, uint32_t kCount>
  JAX_MMA_DEVICE void add_received(Accumulator (&sums)[kCount], uint32_t chunk,
                                   uint32_t first) const {
#pragma unroll 1
    for (uint32_t sender = 0; sender < others(); ++sender) {
#pragma unroll
      for (uint32_t i = 0; i < kCount; i += 4) {
        const auto words =
            arch::load_smem<arch::Words4>(slot_of(chunk, sender) + (first + i) * kValueBytes);
#pragma unroll
        for (uint32_t j = 0; j < 4; ++j) sums[i + j] += arch::bit_cast<Accumulator>(words.word[j]);
      }
    }
  }

 private:
  // Threads are interleaved in runs of four values, so that a warp's access has no bank conflict.
  static constexpr uint32_t kValueBytes = 4 * arch::kWarpgroupThreads;
  static constexpr uint32_t kChunkBytes = kValues * kValueBytes;

  JAX_MMA_DEVICE uint32_t others() const { return schedule_.split_k - 1; }

  JAX_MMA_DEVICE uint32_t owner_of(uint32_t chunk) const {
    return schedule_.by_splits.remainder(chunk);
  }

  JAX_MMA_DEVICE arch::SmemAddress slot_of(uint32_t chunk, uint32_t sender) const {
    const uint32_t slot = schedule_.by_splits.quotient(chunk) * others() + sender;
    const uint32_t thread = arch::thread_index() % arch::kWarpgroupThreads;
    return inbox_ + slot * kChunkBytes + thread * uint32_t{sizeof(arch::Words4)};
  }

  const Schedule& schedule_;
  CtaCoord cta_;
  arch::SmemAddress inbox_, barrier_;
};

}  // namespace jax_mma
