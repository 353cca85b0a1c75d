// The kernel for every warp-level MMA instruction: mma, mma.sp and wmma on NVIDIA, and MFMA,
// SMFMAC, WMMA and SWMMAC on AMD. It computes
//
//   C[m, n] = epilogue(sum over k of A[m, k] * B[n, k]),
//
// where A is the weight and B holds the activations. A CTA computes one tile. Config::Pipeline
// brings the operands through smem, and each warp multiplies its own rectangle of the tile.
//
// With split-K each split writes its accumulators as a matrix of its own, and XLA adds those up in
// order.
//
// Along a ragged N, only the device knows how many tiles there are. The grid has more CTAs than any
// sizes need, and those left over clear the results of the tokens that are in no group.
#pragma once

#include "warp_mma/output.cuh"
#include "warp_mma/warp_tile.cuh"

namespace jax_mma {

template <class Config>
class WarpMmaKernel {
 public:
  using Parameters = WarpMmaParameters<Config>;

  static JAX_MMA_DEVICE void run(const Parameters& parameters) {
    const Schedule& schedule = parameters.schedule;
    const Scheduler scheduler(schedule, parameters.groups);
    const uint32_t tiles = scheduler.cluster_tiles();
    if constexpr (Config::kRagged == Ragged::kN) {
      if (arch::cta_index() >= tiles * schedule.split_k) {
        return clear_other_tokens(parameters, scheduler);
      }
    }
    const uint32_t number = number_of_cta(tiles * schedule.split_k);
    const CtaCoord cta{0, 0, /*split=*/number / tiles};
    const Work work = scheduler.work(number % tiles, cta);
    const Output output = output_of(parameters, work, cta.split);

    const uint32_t warp = arch::warp_index();
    const uint32_t warp_m = warp % Config::kWarpsM * Warp::kM;
    const uint32_t warp_n = warp / Config::kWarpsM * Warp::kN;
    const auto origin_of = [&](uint32_t strip) {
      return OutputCoord{work.tile.batch,
                         work.tile.m + warp_m + (kMMajor ? 0 : strip * Fragments::kM),
                         work.tile.n + warp_n + (kMMajor ? strip * Fragments::kN : 0)};
    };

    Range iterations = schedule.iterations_of(cta);
    if constexpr (Config::kRagged == Ragged::kK) {
      const uint32_t tokens = work.tokens.end - work.tokens.begin;
      iterations = schedule.iterations_of(cta, ceil_div(tokens, Config::kIterationK));
      if (iterations.begin == iterations.end) {
#pragma unroll 1
        for (uint32_t strip = 0; strip < kStrips; ++strip) {
          Strip::write_zeros(origin_of(strip), output, schedule);
        }
        return;
      }
    }

    const arch::SmemAddress smem = arch::smem_start();
    Warp warp_tile(warp_m, warp_n);
    Config::Pipeline::run(parameters, smem, work, iterations, warp_tile);
    warp_tile.finish();

    // The pipeline has ended with a barrier, so its smem is free for the output.
    const arch::SmemAddress strip_smem = smem + warp * Strip::kBytes;
#pragma unroll
    for (uint32_t strip = 0; strip < kStrips; ++strip) {
      store_strip(warp_tile, strip, strip_smem);
      Strip::write(strip_smem, origin_of(strip), output, parameters.terms, schedule);
    }
  }

 private:
  using Warp = WarpTile<Config>;
  using Fragments = typename Config::Fragments;
  using Scheduler = TileScheduler<Config>;
  using Output = OutputMatrix<typename Config::OutputElement>;

  // A strip is one fragment thick, and runs along the result's contiguous axis.
  static constexpr bool kMMajor = Config::kOutputMMajor;
  static constexpr uint32_t kStrips = kMMajor ? Warp::kFragmentsN : Warp::kWeightFragments;
  using Strip =
      OutputStrip<Config, kMMajor ? Warp::kM : Fragments::kM, kMMajor ? Fragments::kN : Warp::kN>;

  static constexpr uint32_t kWarps = Config::kWarpsM * Config::kWarpsN;
  static_assert(Config::kThreads == kWarps * arch::kWarpThreads);
  static constexpr uint32_t kPipelineBytes = Config::kStages * WarpMmaStage<Config>::kBytes;
  static constexpr uint32_t kOutputBytes = kWarps * Strip::kBytes;
  static_assert(Config::kSmemBytes == max(kPipelineBytes, kOutputBytes));

  // The hardware sends successive CTAs to the chiplets in turn, and each chiplet has its own L2.
  // This gives each chiplet a contiguous range of the work, whose tiles share operands.
  static JAX_MMA_DEVICE uint32_t number_of_cta(uint32_t ctas) {
    const uint32_t chiplet = arch::cta_index() % Config::kChiplets;
    const uint32_t first_of_chiplet =
        chiplet * (ctas / Config::kChiplets) + min(chiplet, ctas % Config::kChiplets);
    return first_of_chiplet + arch::cta_index() / Config::kChiplets;
  }

  static JAX_MMA_DEVICE Output output_of(const Parameters& parameters, Work work, uint32_t split) {
    const Schedule& schedule = parameters.schedule;
    constexpr bool kGroupsShareMatrix = Config::kRagged == Ragged::kN;
    const uint32_t matrix =
        split * parameters.output_matrices + (kGroupsShareMatrix ? 0 : work.tile.batch);
    const uint32_t lines = kMMajor ? schedule.n : schedule.m;
    return {parameters.output + uint64_t{matrix} * schedule.m * schedule.n,
            kGroupsShareMatrix ? work.tokens.end : lines};
  }

  static JAX_MMA_DEVICE void store_strip(const Warp& warp_tile, uint32_t strip,
                                         arch::SmemAddress smem) {
#pragma unroll
    for (uint32_t weight = 0; weight < Config::A::kMatrices; ++weight) {
#pragma unroll
      for (uint32_t i = 0; i < Warp::kWeightFragments * Warp::kFragmentsN / kStrips; ++i) {
        const uint32_t offset =
            kMMajor ? Strip::offset(i * Fragments::kM, 0) : Strip::offset(0, i * Fragments::kN);
        const uint32_t fragment_m = weight * Warp::kWeightFragments + (kMMajor ? i : strip);
        warp_tile.template store<Strip>(smem + weight * Strip::kWeightBytes + offset, fragment_m,
                                        kMMajor ? strip : i);
      }
    }
  }

  // The grid has one column of tiles more than the Schedule, so some CTAs always come here.
  static JAX_MMA_DEVICE void clear_other_tokens(const Parameters& parameters,
                                                const Scheduler& scheduler) {
    const Schedule& schedule = parameters.schedule;
    const uint32_t busy = scheduler.cluster_tiles() * schedule.split_k;
    const uint32_t all = (schedule.cluster_tiles + schedule.cluster_tiles_m) * schedule.split_k;
    const uint32_t warp = (arch::cta_index() - busy) * kWarps + arch::warp_index();
    const Output output = output_of(parameters, {}, /*split=*/warp % schedule.split_k);
    scheduler.clear_other_tokens(output.data, warp / schedule.split_k,
                                 (all - busy) / schedule.split_k * kWarps);
  }
};

}  // namespace jax_mma
