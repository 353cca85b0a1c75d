// Two stages filled through registers, for AMD, older NVIDIA, and operands that need converting.
//
// While the warps multiply one stage, they store the next from registers, and request the one after
// that. So a load from global memory has a whole stage to arrive, and a stage has one barrier.
#pragma once

#include "warp_mma/stage.cuh"
#include "warp_mma/staging.cuh"

namespace jax_mma {

template <class Config>
class RegisterPipeline {
  using Stage = WarpMmaStage<Config>;
  using Scale = typename Config::ScaleElement;
  // Where a step has several stages, each pair has one StageNumber::base.
  static constexpr uint32_t kStagesPerBase = min(Stage::kPerIteration, 2);
  static_assert(Config::kStages == 2 && Stage::kPerIteration % kStagesPerBase == 0);
  static_assert(Config::kGroupSize == 0 || Config::kTileM <= Config::kThreads);

 public:
  static constexpr uint32_t kRemainingMetadataFlip = 0;

  // Has `product` multiply each stage, the last first: only the last two need tests at the edge.
  template <class Warp>
  static JAX_MMA_DEVICE void run(const WarpMmaParameters<Config>& parameters,
                                 arch::SmemAddress smem, OutputCoord tile, Range iterations,
                                 Warp& warp) {
    const uint32_t first = iterations.begin * Stage::kPerIteration;
    uint32_t end = iterations.end * Stage::kPerIteration;
    // A branch would part the loads from the products, so there is no test for the first stage:
    // counting past it names that stage, or that pair, again.
    const auto from_end = [&](uint32_t count) {
      const uint32_t back = round_up(count, kStagesPerBase);
      return StageNumber{max(end, first + back) - back, back - count};
    };
    // Both stages are requested before either is awaited. No accumulator needs its register yet.
    RegisterPipeline held(parameters, tile), last = held;
    last.template fetch<true>(from_end(1));
    held.template fetch<true>(from_end(2));
    last.template store_and_prefetch<AllOps, 0, false>(smem, {});
    // If those were all, the loop would request ragged stages again, without the tests.
    held.a_.clamp_addresses_if(end == first + kStagesPerBase);
    held.b_.clamp_addresses_if(end == first + kStagesPerBase);
    arch::sync_cta();

    arch::SmemAddress stage = smem;
#pragma unroll 1
    do {
      if constexpr (Stage::kPerIteration % 2 == 0) stage = smem;  // so that addresses are constants
      unrolled<Stage::kPerIteration>([&](auto in_iteration) {
        constexpr uint32_t kStage = in_iteration;
        const arch::SmemAddress other = 2 * smem + Stage::kBytes - stage;
        warp.template multiply<kStage>(stage, [&](auto range) {
          held.template store_and_prefetch<decltype(range), kStage + 1, true>(other,
                                                                              from_end(kStage + 3));
        });
        arch::sync_cta();
        stage = other;
      });
      end -= Stage::kPerIteration;
    } while (end != first);
  }

 private:
  JAX_MMA_DEVICE RegisterPipeline(const WarpMmaParameters<Config>& parameters, OutputCoord tile)
      : a_(parameters.a, parameters.a_batch.matrix(tile.batch), tile.m),
        b_(parameters.b, parameters.b_batch.matrix(tile.batch), tile.n),
        scale_array_(parameters.scales),
        row_scales_(scale_array_, parameters.a_batch.matrix(tile.batch), parameters.schedule.m,
                    tile.m + arch::thread_index() % Config::kTileM) {}

  template <bool kRagged>
  JAX_MMA_DEVICE void fetch(StageNumber stage) {
    a_.template fetch<kRagged>(stage);
    b_.template fetch<kRagged>(stage);
    fetch_scales(stage);
  }

  JAX_MMA_DEVICE void fetch_scales(StageNumber stage) {
    if constexpr (Config::kGroupSize != 0) {
#pragma unroll
      for (uint32_t interval = 0; interval < Stage::kIntervals; ++interval) {
        const uint32_t k = (stage.base + stage.further) * Config::kTileK;
        scales_[interval] = row_scales_.at(scale_array_, k + interval * Config::kIntervalK);
      }
    }
  }

  // Stores a share of stage kStage of a step. A round's scales travel with its last stage.
  template <class OpRange, uint32_t kStage, bool kFetches>
  JAX_MMA_DEVICE void store_and_prefetch(arch::SmemAddress stage, StageNumber next) {
    a_.template store_and_prefetch<OpRange, kFetches>(stage, next);
    b_.template store_and_prefetch<OpRange, kFetches>(stage + Stage::kBOffset, next);
    if constexpr (Config::kGroupSize != 0 && OpRange::kIsFirst) {
#pragma unroll
      for (uint32_t interval = 0;
           (kStage + 1) % Stage::kPerInterval == 0 && interval < Stage::kIntervals; ++interval) {
        arch::store_smem(stage + Stage::scale_offset(interval, arch::thread_index()),
                         widen<float>(scales_[interval]));
      }
      if (kFetches && (kStage + 2) % Stage::kPerInterval == 0) fetch_scales(next);
    }
  }

  StagedOperand<typename Config::A, Config::kTileK, Config::kThreads> a_;
  StagedOperand<typename Config::B, Config::kTileK, Config::kThreads> b_;
  ScaleArray scale_array_;
  RowScales<Scale, Config::kGroupSize> row_scales_;
  Scale scales_[Stage::kIntervals];
};

}  // namespace jax_mma
