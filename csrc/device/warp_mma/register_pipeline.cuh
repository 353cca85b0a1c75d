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
  static constexpr bool kAdjusts = Stage::AScales::Adjustment::kIsNeeded || Config::kScalesCodes;
  // Where an iteration has several stages, each pair of them has one StageNumber::base.
  static constexpr uint32_t kStagesPerBase = min(Stage::kPerIteration, 2);
  static_assert(Config::kStages == 2 && Stage::kPerIteration % kStagesPerBase == 0);
  static_assert(Config::A::kTileMn <= Config::kThreads ||
                !(Config::AScales::kGroupSize || kAdjusts));
  static_assert(Config::kTileN <= Config::kThreads || !Config::BScales::kGroupSize);
  static_assert(!Stage::BScales::Adjustment::kIsNeeded);

 public:
  static constexpr uint32_t kRemainingMetadataFlip = 0;

  // Has `warp` multiply each stage. It starts with the last along K, because only the last two need
  // bounds checks, and the main loop then has none.
  template <class Warp>
  static JAX_MMA_DEVICE void run(const WarpMmaParameters<Config>& parameters,
                                 arch::SmemAddress smem, Work work, Range iterations, Warp& warp) {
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
    RegisterPipeline held(parameters, work), last = held;
    last.template fetch</*kChecksBounds=*/true>(from_end(1));
    held.template fetch</*kChecksBounds=*/true>(from_end(2));
    AScales a_scales = own_row_of_a(parameters, work.tile);
    const uint32_t column = work.tile.n + arch::thread_index() % Config::kTileN;
    BScales b_scales(parameters.b_scales, parameters.b_batch.matrix(work.tile.batch), column);
    a_scales.start(from_end(1), from_end(2), from_end(3));
    b_scales.start(from_end(1), from_end(2), from_end(3));
    a_scales.store_start(smem, smem + Stage::kBytes);
    b_scales.store_start(smem, smem + Stage::kBytes);
    if constexpr (kAdjusts) arch::sync_cta();
    last.template store_and_prefetch<AllOps, /*kFetches=*/false>(smem, {});
    // If the range has no other stages, the loop would prefetch these partial ones again without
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
          // Filling a table leaves the first ranges no time for scales.
          if constexpr (Config::CodeTable::kFillOps > 0 ? range.kEndsFirstThird : range.kIsFirst) {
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
  JAX_MMA_DEVICE RegisterPipeline(const WarpMmaParameters<Config>& parameters, Work work)
      : a_(parameters.a_of_warp(), parameters.a_slice(work)),
        b_(parameters.b, parameters.b_slice(work)) {}

  static JAX_MMA_DEVICE AScales own_row_of_a(const WarpMmaParameters<Config>& parameters,
                                             OutputCoord tile) {
    const uint32_t row = tile.m + arch::thread_index() % Config::kTileM;
    const bool is_up = arch::thread_index() % Config::A::kTileMn >= Config::kTileM;
    ScaleArray array = parameters.a_scales;
    array.data = is_up ? parameters.up_scales.data : array.data;
    array.zero_points = is_up ? parameters.up_scales.zero_points : array.zero_points;
    OuterPowers powers{1, 1};
    if constexpr (Config::kFoldsTerms) {
      powers = Epilogue<Config>().start_row(parameters.terms, parameters.schedule, tile.batch, row);
    }
    return {array, parameters.a_batch.matrix(tile.batch), row, is_up ? powers.up : powers.a};
  }

  template <bool kChecksBounds>
  JAX_MMA_DEVICE void fetch(StageNumber stage) {
    a_.template fetch<kChecksBounds>(stage);
    b_.template fetch<kChecksBounds>(stage);
  }

  // Does one range of a stage's staging ops: it stores what is held, and if kFetches prefetches
  // from `next`.
  template <class OpRange, bool kFetches>
  JAX_MMA_DEVICE void store_and_prefetch(arch::SmemAddress stage, StageNumber next) {
    if constexpr (OpRange::kIsFirst) a_.load_adjustments(stage);
    a_.template store_and_prefetch<OpRange, kFetches>(stage, next);
    b_.template store_and_prefetch<OpRange, kFetches>(stage + Stage::kBOffset, next);
  }

  StagedOperand<Config, typename Config::A, typename Stage::AScales> a_;
  StagedOperand<Config, typename Config::B, typename Stage::BScales> b_;
};

}  // namespace jax_mma
