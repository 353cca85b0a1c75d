// The circular queue of smem stages between one producer thread and the consumer warps.
#pragma once

#include "arch/cluster.cuh"
#include "arch/mbarrier.cuh"
#include "arch/warpgroup.cuh"

namespace jax_mma {

// Each thread keeps its own copy of the pipeline's state: a stage and a phase. A stage has two
// barriers. `full` completes when its bytes have landed, and `empty` when every warp that reads
// those bytes, in any CTA that they were multicast to, has released it.
template <uint32_t kStages, uint32_t kStageBytes>
class TmaPipeline {
 public:
  static constexpr uint32_t kBarrierBytes = 2 * kStages * arch::kMbarrierBytes;

  JAX_MMA_DEVICE TmaPipeline(arch::SmemAddress stages, arch::SmemAddress barriers)
      : stages_(stages), barriers_(barriers) {}

  // One whole warp calls this, once. `storing_threads` fill a part of each stage without TMA.
  JAX_MMA_DEVICE void initialize(uint32_t reading_warps, uint32_t storing_threads) const {
    static_assert(kStages >= 2 && kStages <= arch::kWarpThreads);
    const uint32_t stage = arch::lane_index();
    if (stage < kStages) {
      arch::mbarrier_init(full(stage), 1 + storing_threads);
      arch::mbarrier_init(empty(stage), reading_warps);
    }
    arch::fence_mbarrier_init();
  }

  JAX_MMA_DEVICE arch::SmemAddress stage() const { return stages_ + index_ * kStageBytes; }
  JAX_MMA_DEVICE arch::SmemAddress empty_barrier() const { return empty(index_); }

  // Waits until the stage is free. Returns the barrier that the `bytes` of copies must signal.
  JAX_MMA_DEVICE arch::SmemAddress acquire(uint32_t bytes) const {
    wait_until_empty();
    arch::mbarrier_arrive_expecting(full(index_), bytes);
    return full(index_);
  }

  JAX_MMA_DEVICE void wait_until_empty() const { arch::mbarrier_wait(empty(index_), phase_ ^ 1); }

  JAX_MMA_DEVICE void wait_until_all_empty() {
#pragma unroll 1
    for (uint32_t stage = 0; stage < kStages; ++stage, advance()) wait_until_empty();
  }

  // Each storing thread calls this once it has stored its part.
  JAX_MMA_DEVICE void publish_stores() const {
    arch::mbarrier_arrive(arch::map_to_cta(full(index_), arch::cluster_rank()));
  }

  JAX_MMA_DEVICE void wait_until_full() const { arch::mbarrier_wait(full(index_), phase_); }

  JAX_MMA_DEVICE void advance() {
    if (++index_ == kStages) {
      index_ = 0;
      phase_ ^= 1;
    }
  }

 private:
  JAX_MMA_DEVICE arch::SmemAddress full(uint32_t stage) const {
    return barriers_ + stage * arch::kMbarrierBytes;
  }
  JAX_MMA_DEVICE arch::SmemAddress empty(uint32_t stage) const { return full(kStages + stage); }

  arch::SmemAddress stages_, barriers_;
  uint32_t index_ = 0, phase_ = 0;
};

// The CTAs whose producers write into this CTA's stages: ranks `first` to `first + count - 1`.
class Producers {
 public:
  JAX_MMA_DEVICE Producers(uint32_t first, uint32_t count)
      : rank_(
            arch::computed_once(arch::lane_index() < count ? first + arch::lane_index() : kNone)) {}

  // A warp calls this when its MMAs have finished reading a stage. One lane tells each CTA.
  JAX_MMA_DEVICE void release(arch::SmemAddress empty_barrier) const {
    if (rank_ != kNone) arch::mbarrier_arrive(arch::map_to_cta(empty_barrier, rank_));
  }

 private:
  static constexpr uint32_t kNone = ~0u;
  uint32_t rank_;
};

}  // namespace jax_mma
