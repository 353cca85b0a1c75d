// The tiles that one persistent CTA goes through, and its share of each one's K.
#pragma once

#include "common/tile_scheduler.cuh"

namespace jax_mma {

// Whole warps use it.
template <class Config>
class ClusterTiles {
 public:
  JAX_MMA_DEVICE ClusterTiles(const Schedule& schedule, const GroupArray& groups, CtaCoord cta)
      : schedule_(schedule), scheduler_(schedule, groups), cta_(cta) {}

  // The grid of a ragged product has to allow for more tiles than there usually are.
  JAX_MMA_DEVICE bool has_any() const {
    return Config::kRagged != Ragged::kN || first() < scheduler_.cluster_tiles();
  }

  // Calls `body(work, iterations)` for each tile.
  template <class Body>
  JAX_MMA_DEVICE void for_each(Body body) const {
    const uint32_t clusters = schedule_.by_cluster.quotient(arch::cta_count());
    for (uint32_t tile = first(); tile < scheduler_.cluster_tiles(); tile += clusters) {
      const Work work = scheduler_.work(tile, cta_);
      body(work,
           schedule_.iterations_of(cta_, kRaggedK ? stages_of(work) : schedule_.k_iterations));
    }
  }

  // A group along K is walked backwards. Only the first iteration can then be short, and it is
  // dealt with before the main loop.
  static JAX_MMA_DEVICE uint32_t k_of(Work work, uint32_t iteration) {
    if (!kRaggedK) return iteration * Config::kTileK;
    return work.tokens.begin + (stages_of(work) - 1 - iteration) * Config::kTileK;
  }

  // One warp of each CTA calls this.
  JAX_MMA_DEVICE void clear_other_tokens(void* output) const {
    scheduler_.clear_other_tokens(static_cast<typename Config::OutputElement*>(output),
                                  arch::cta_index(), arch::cta_count());
  }

 private:
  static constexpr bool kRaggedK = Config::kRagged == Ragged::kK;

  JAX_MMA_DEVICE uint32_t first() const { return schedule_.by_cluster.quotient(arch::cta_index()); }

  static JAX_MMA_DEVICE uint32_t stages_of(Work work) {
    return ceil_div(work.tokens.end - work.tokens.begin, Config::kTileK);
  }

  const Schedule& schedule_;
  TileScheduler<Config> scheduler_;
  CtaCoord cta_;
};

}  // namespace jax_mma
