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
    const arch::SmemAddress smem = arch::smem_start();
    const uint32_t work = work_of_cta(schedule.cluster_tiles * schedule.split_k);
    const CtaCoord cta{0, 0, /*split=*/work / schedule.cluster_tiles};
    const OutputCoord tile =
        schedule.template tile<Config::kTileM, Config::kTileN>(work % schedule.cluster_tiles, cta);

    const uint32_t warp = arch::warp_index();
    const uint32_t warp_m = warp % Config::kWarpsM * Warp::kM;
    const uint32_t warp_n = warp / Config::kWarpsM * Warp::kN;
    Warp warp_tile(warp_m, warp_n);
    Config::Pipeline::run(parameters, smem, tile, schedule.iterations_of(cta), warp_tile);
    warp_tile.finish();

    // The pipeline has ended with a barrier, so its smem is free for the output.
    const arch::SmemAddress strip_smem = smem + warp * Strip::kBytes;
#pragma unroll
    for (uint32_t strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (uint32_t i = 0; i < Warp::kFragmentsM * Warp::kFragmentsN / kStrips; ++i) {
        if constexpr (kMMajor) {
          warp_tile.template store<Strip>(strip_smem + Strip::offset(i * Fragments::kM, 0), i,
                                          strip);
        } else {
          warp_tile.template store<Strip>(strip_smem + Strip::offset(0, i * Fragments::kN), strip,
                                          i);
        }
      }
      const uint32_t strip_m = kMMajor ? 0 : strip * Fragments::kM;
      const uint32_t strip_n = kMMajor ? strip * Fragments::kN : 0;
      const OutputCoord origin{tile.batch, tile.m + warp_m + strip_m, tile.n + warp_n + strip_n};
      const uint32_t matrix = cta.split * parameters.batch_size + tile.batch;
      Strip::write(strip_smem, origin, parameters.output, matrix, parameters.terms, schedule);
    }
  }

 private:
  using Warp = WarpTile<Config>;
  using Fragments = typename Config::Fragments;

  // A strip is one fragment thick, and runs along the result's contiguous axis.
  static constexpr bool kMMajor = Config::kOutputMMajor;
  static constexpr uint32_t kStrips = kMMajor ? Warp::kFragmentsN : Warp::kFragmentsM;
  using Strip =
      OutputStrip<Config, kMMajor ? Warp::kM : Fragments::kM, kMMajor ? Fragments::kN : Warp::kN>;

  static constexpr uint32_t kWarps = Config::kWarpsM * Config::kWarpsN;
  static_assert(Config::kThreads == kWarps * arch::kWarpThreads);
  static constexpr uint32_t kPipelineBytes = Config::kStages * WarpMmaStage<Config>::kBytes;
  static constexpr uint32_t kOutputBytes = kWarps * Strip::kBytes;
  static_assert(Config::kSmemBytes == max(kPipelineBytes, kOutputBytes));

  // The hardware sends successive CTAs to the chiplets in turn, and each chiplet has its own L2.
  // This gives each chiplet a contiguous range of the work, whose tiles share operands.
  static JAX_MMA_DEVICE uint32_t work_of_cta(uint32_t ctas) {
    const uint32_t chiplet = arch::cta_index() % Config::kChiplets;
    const uint32_t first_of_chiplet =
        chiplet * (ctas / Config::kChiplets) + min(chiplet, ctas % Config::kChiplets);
    return first_of_chiplet + arch::cta_index() / Config::kChiplets;
  }
};

}  // namespace jax_mma
