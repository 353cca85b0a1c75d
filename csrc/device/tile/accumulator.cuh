// Where the values of a warpgroup's accumulator lie in its slice of 64 rows.
#pragma once

#include "arch/warpgroup.cuh"

namespace jax_mma {

constexpr uint32_t kSliceRows = 64;

// A thread holds values of two rows. This says which of the two.
JAX_MMA_DEVICE constexpr uint32_t accumulator_half(uint32_t value) { return value / 2 % 2; }

JAX_MMA_DEVICE uint32_t accumulator_token(uint32_t value) {
  return value / 4 * 8 + arch::lane_index() % 4 * 2 + value % 2;
}

// Which row of the slice a thread's `half` stands for. wgmma's own order has a run of 1: each warp
// takes 16 rows, and a thread's two are eight apart. A weight that passes through registers may
// deal its rows differently, so that the kRun neighbours in one 16-bit word stay with the same
// lane.
template <uint32_t kRun>
JAX_MMA_DEVICE uint32_t slice_row(uint32_t half) {
  const uint32_t warp = arch::thread_index() % arch::kWarpgroupThreads / arch::kWarpThreads;
  const uint32_t turn = 2 * warp + half;
  return turn / kRun * 8 * kRun + arch::lane_index() / 4 * kRun + turn % kRun;
}

}  // namespace jax_mma
