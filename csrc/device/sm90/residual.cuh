// A residual is a term of the epilogue that has the result's shape, such as `c`. Its tile follows
// the operands through the pipeline's stages, so it is in smem when the main loop ends.
#pragma once

#include "sm90/chunk.cuh"

namespace jax_mma {

// A round is one chunk for each consumer. A stage takes as many as fit into its first kRoom bytes.
template <class Config, uint32_t kRoom>
class Residual {
 public:
  using Chunks = Chunk<Config, typename Config::ResidualElement>;

 private:
  static constexpr uint32_t kConsumerM = Config::kTileM / Config::kConsumers;
  static constexpr uint32_t kSubtileRounds = Config::kTileN / Chunks::kN;
  static constexpr uint32_t kRounds = kConsumerM / kSubtileM * kSubtileRounds;
  static constexpr uint32_t kRoundBytes = Config::kConsumers * Chunks::kBytes;
  static constexpr uint32_t kStageRounds = max(kRoom / kRoundBytes, 1);
  static_assert(kRoundBytes <= kRoom || !Config::kStagesResidual);

 public:
  static constexpr uint32_t kStages = Config::kStagesResidual ? ceil_div(kRounds, kStageRounds) : 0;

  // The producer's thread calls this after a tile's last iteration. The batch is the residual's
  // own.
  template <class Pipeline>
  static JAX_MMA_DEVICE void load(Pipeline& pipeline, const arch::TensorMap& map,
                                  OutputCoord tile) {
    const TileSource source{arch::cache_policy(/*evict_first=*/true)};
#pragma unroll 1
    for (uint32_t first = 0; first < kRounds; first += kStageRounds, pipeline.advance()) {
      const uint32_t chunks = min(kStageRounds, kRounds - first) * Config::kConsumers;
      const arch::SmemAddress full = pipeline.acquire(chunks * Chunks::Panels::kBytes);
#pragma unroll 1
      for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
        const uint32_t round = first + chunk / Config::kConsumers;
        const uint32_t m =
            chunk % Config::kConsumers * kConsumerM + round / kSubtileRounds * kSubtileM;
        const uint32_t n = round % kSubtileRounds * Chunks::kN;
        Chunks::Panels::load(pipeline.stage() + chunk * Chunks::kBytes, map, source,
                             Chunks::box({tile.batch, tile.m + m, tile.n + n}), full);
      }
    }
  }

  // Every consumer calls these two before and after each of its rounds, even those past the edge.
  template <class Pipeline>
  static JAX_MMA_DEVICE arch::SmemAddress await(const Pipeline& pipeline, uint32_t round,
                                                uint32_t consumer) {
    if (round % kStageRounds == 0) pipeline.wait_until_full();
    return pipeline.stage() + round % kStageRounds * kRoundBytes + consumer * Chunks::kBytes;
  }

  template <class Pipeline, class Producers>
  static JAX_MMA_DEVICE void release(Pipeline& pipeline, Producers producers, uint32_t round) {
    if ((round + 1) % kStageRounds != 0 && round + 1 != kRounds) return;
    arch::sync_warp();
    producers.release(pipeline.empty_barrier());
    pipeline.advance();
  }
};

}  // namespace jax_mma
