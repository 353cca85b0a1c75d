// The kernel for every warp-level instruction: mma, mma.sp and wmma on NVIDIA, and MFMA, SMFMAC,
// WMMA and SWMMAC on AMD. Like the Hopper kernel it computes
//
//   result[row, token] = epilogue(sum over depth of weight * tokens),
//
// with the weight as operand A. A block computes one tile. Its pipeline brings the operands through
// shared memory, and each warp multiplies its own rectangle.
//
// With split-K each split writes its sums as a matrix of its own, and XLA adds those up in order.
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
    const CtaCoord cta{0, 0, work / schedule.cluster_tiles};
    const OutputCoord tile =
        schedule.template tile<Config::kTileM, Config::kTileN>(work % schedule.cluster_tiles, cta);

    const uint32_t warp = arch::warp_index();
    const uint32_t warp_m = warp % Config::kWarpsM * Warp::kM;
    const uint32_t warp_n = warp / Config::kWarpsM * Warp::kN;
    Warp warp_tile(warp_m, warp_n);
    Config::Pipeline::run(parameters, smem, tile, schedule.iterations_of(cta), warp_tile);
    warp_tile.finish();

    // The pipeline has ended with a barrier, so its memory is free.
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
      const OutputCoord origin{tile.batch, tile.m + warp_m + (kMMajor ? 0 : strip * Fragments::kM),
                               tile.n + warp_n + (kMMajor ? strip * Fragments::kN : 0)};
      Strip::write(strip_smem, origin, parameters.output,
                   cta.split * parameters.batch_size + tile.batch, parameters.terms, schedule);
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
  static_assert(Config::kSmemBytes ==
                max(Config::kStages * WarpMmaStage<Config>::kBytes, kWarps* Strip::kBytes));

  // Successive blocks go to the chiplets in turn, and each chiplet has its own L2. This gives each
  // one a contiguous range of the work, whose tiles share operands.
  static JAX_MMA_DEVICE uint32_t work_of_cta(uint32_t ctas) {
    const uint32_t chiplet = arch::cta_index() % Config::kChiplets;
    return chiplet * (ctas / Config::kChiplets) + min(chiplet, ctas % Config::kChiplets) +
           arch::cta_index() / Config::kChiplets;
  }
};

}  // namespace jax_mma
