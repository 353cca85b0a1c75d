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
  // Where an iteration has several stages, each pair of them has one StageNumber::base.
  static constexpr uint32_t kStagesPerBase = min(Stage::kPerIteration, 2);
  static_assert(Config::kStages == 2 && Stage::kPerIteration % kStagesPerBase == 0);
  static_assert(Config::kGroupSize == 0 || Config::kTileM <= Config::kThreads);

 public:
  static constexpr uint32_t kRemainingMetadataFlip = 0;

  // Has `warp` multiply each stage. It starts with the last along K, because only the last two need
  // bounds checks, and the main loop then has none.
  template <class Warp>
  static JAX_MMA_DEVICE void run(const WarpMmaParameters<Config>& parameters,
                                 arch::SmemAddress smem, OutputCoord tile, Range iterations,
                                 Warp& warp) {
    const uint32_t first = iterations.begin * Stage::kPerIteration;
    uint32_t end = iterations.end * Stage::kPerIteration;
    // The number of the stage that lies `count` before `end`. A branch would keep the compiler from
    // interleaving the loads with the MMAs, so prefetching never stops: counting past the first
    // stage names that stage, or that pair of stages, again.
    const auto from_end = [&](uint32_t count) {
      const uint32_t back = round_up(count, kStagesPerBase);
      return StageNumber{max(end, first + back) - back, back - count};
    };
    // Both stages are requested before either is awaited. There are registers for that, since the
    // accumulators are not yet live.
    RegisterPipeline held(parameters, tile), last = held;
    last.template fetch</*kRagged=*/true>(from_end(1));
    held.template fetch</*kRagged=*/true>(from_end(2));
    last.clear_scales_past_end(from_end(1));
    last.template store_and_prefetch<AllOps, 0, /*kFetches=*/false>(smem, {});
    held.clear_scales_past_end(from_end(2));
    // If the range has no other stages, the loop would prefetch these ragged ones again without
    // bounds checks. Clamping keeps those unused loads inside the arrays.
    const bool all_fetched = end == first + kStagesPerBase;
    held.a_.clamp_addresses_if(all_fetched);
    held.b_.clamp_addresses_if(all_fetched);
    arch::sync_cta();

    arch::SmemAddress stage = smem;
#pragma unroll 1
    do {
      // After an even number of stages this holds anyway. Saying so makes the addresses constants.
      if constexpr (Stage::kPerIteration % 2 == 0) stage = smem;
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
        scales_[interval] = row_scales_.at(scale_array_, k_of(stage, interval));
      }
    }
  }

  JAX_MMA_DEVICE void clear_scales_past_end(StageNumber stage) {
    if constexpr (Config::kGroupSize != 0) {
#pragma unroll
      for (uint32_t interval = 0; interval < Stage::kIntervals; ++interval) {
        scales_[interval] =
            row_scales_.unless_past_end(scales_[interval], scale_array_, k_of(stage, interval));
      }
    }
  }

  static JAX_MMA_DEVICE uint32_t k_of(StageNumber stage, uint32_t interval) {
    return (stage.base + stage.further) * Config::kTileK + interval * Config::kIntervalK;
  }

  // Does one range of the staging ops for stage kStage of an iteration: it stores what is held, and
  // if kFetches prefetches from `next`. An interval's scales travel with its last stage.
  template <class OpRange, uint32_t kStage, bool kFetches>
  JAX_MMA_DEVICE void store_and_prefetch(arch::SmemAddress stage, StageNumber next) {
    a_.template store_and_prefetch<OpRange, kFetches>(stage, next);
    b_.template store_and_prefetch<OpRange, kFetches>(stage + Stage::kBOffset, next);
    if constexpr (Config::kGroupSize != 0 && OpRange::kIsFirst) {
      constexpr bool kEndsInterval = (kStage + 1) % Stage::kPerInterval == 0;
      constexpr bool kNextEndsInterval = (kStage + 2) % Stage::kPerInterval == 0;
      if constexpr (kEndsInterval) {
#pragma unroll
        for (uint32_t interval = 0; interval < Stage::kIntervals; ++interval) {
          arch::store_smem(stage + Stage::scale_offset(interval, arch::thread_index()),
                           widen<float>(scales_[interval]));
        }
      }
      if constexpr (kFetches && kNextEndsInterval) fetch_scales(next);
    }
  }

  StagedOperand<typename Config::A, Config::kTileK, Config::kThreads> a_;
  StagedOperand<typename Config::B, Config::kTileK, Config::kThreads> b_;
  ScaleArray scale_array_;
  RowScales<Scale, Config::kGroupSize> row_scales_;
  Scale scales_[Stage::kIntervals];
};

}  // namespace jax_mma
