// Two stages filled through registers, for AMD, older NVIDIA, and operands that need converting.
//
// While the warps multiply one stage, they store the next from registers, and request the one after
// that. So a load from global memory has a whole stage to arrive, and a stage has one barrier.
#pragma once

#include "warp_mma/stage.cuh"
#include "warp_mma/staged_scales.cuh"
#include "warp_mma/staging.cuh"

namespace jax_mma {

template <class Config>
class RegisterPipeline {
  using Stage = WarpMmaStage<Config>;
  using AScales = StagedScales<Config, typename Config::AScales, typename Stage::AScales>;
  using BScales = StagedScales<Config, typename Config::BScales, typename Stage::BScales>;
  static constexpr bool kAdjusts = Stage::AScales::Adjustment::kIsNeeded;
  // Where an iteration has several stages, each pair of them has one StageNumber::base.
  static constexpr uint32_t kStagesPerBase = min(Stage::kPerIteration, 2);
  static_assert(Config::kStages == 2 && Stage::kPerIteration % kStagesPerBase == 0);
  static_assert(Config::kTileM <= Config::kThreads || !(Config::AScales::kGroupSize || kAdjusts));
  static_assert(Config::kTileN <= Config::kThreads || !Config::BScales::kGroupSize);
  static_assert(!Stage::BScales::Adjustment::kIsNeeded);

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
    const uint32_t row = tile.m + arch::thread_index() % Config::kTileM;
    const uint32_t column = tile.n + arch::thread_index() % Config::kTileN;
    AScales a_scales(parameters.a_scales, parameters.a_batch.matrix(tile.batch), row,
                     outer_power(parameters, tile.batch, row));
    BScales b_scales(parameters.b_scales, parameters.b_batch.matrix(tile.batch), column);
    a_scales.start(from_end(1), from_end(2), from_end(3));
    b_scales.start(from_end(1), from_end(2), from_end(3));
    a_scales.store_start(smem, smem + Stage::kBytes);
    b_scales.store_start(smem, smem + Stage::kBytes);
    if constexpr (kAdjusts) arch::sync_cta();
    last.template store_and_prefetch<AllOps, /*kFetches=*/false>(smem, {});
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
          held.template store_and_prefetch<decltype(range), true>(other, from_end(kStage + 3));
          if constexpr (range.kIsFirst) {
            a_scales.template advance<kStage>(stage, other, from_end(kStage + 4));
            b_scales.template advance<kStage>(stage, other, from_end(kStage + 4));
          }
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
        b_(parameters.b, parameters.b_batch.matrix(tile.batch), tile.n) {}

  // The power that the epilogue takes out of a row's scales.
  static JAX_MMA_DEVICE float outer_power(const WarpMmaParameters<Config>& parameters,
                                          uint32_t batch, uint32_t row) {
    if constexpr (Config::kFoldsTerms) {
      return Epilogue<Config>().start_row(parameters.terms, parameters.schedule, batch, row).a;
    } else {
      return 1;
    }
  }

  template <bool kRagged>
  JAX_MMA_DEVICE void fetch(StageNumber stage) {
    a_.template fetch<kRagged>(stage);
    b_.template fetch<kRagged>(stage);
  }

  // Does one range of a stage's staging ops: it stores what is held, and if kFetches prefetches
  // from `next`.
  template <class OpRange, bool kFetches>
  JAX_MMA_DEVICE void store_and_prefetch(arch::SmemAddress stage, StageNumber next) {
    if constexpr (OpRange::kIsFirst) a_.load_adjustments(stage);
    a_.template store_and_prefetch<OpRange, kFetches>(stage, next);
    b_.template store_and_prefetch<OpRange, kFetches>(stage + Stage::kBOffset, next);
  }

  StagedOperand<typename Config::A, typename Stage::AScales, Config::kTileK, Config::kThreads> a_;
  StagedOperand<typename Config::B, typename Stage::BScales, Config::kTileK, Config::kThreads> b_;
};

}  // namespace jax_mma
