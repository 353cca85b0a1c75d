// Hints on the order of instructions. They emit nothing.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

// Asks for three other instructions after each of the last kProducts matrix instructions, which is
// how many issue while the shortest one runs. Left alone, the compiler bunches each kind together.
template <uint32_t kProducts>
JAX_MMA_DEVICE void interleave_products() {
  constexpr int kVector = 0x2, kScalar = 0x4, kMatrix = 0x8, kGlobalRead = 0x20, kShared = 0x80;
  // The scheduler's time grows with the square of this, and the others have all issued by then.
  constexpr uint32_t kMostGroups = 64;
#pragma unroll
  for (uint32_t i = 0; i < kProducts && i < kMostGroups; ++i) {
    __builtin_amdgcn_sched_group_barrier(kMatrix, 1, 0);
    __builtin_amdgcn_sched_group_barrier(kVector | kScalar | kGlobalRead | kShared, 3, 0);
  }
}

}  // namespace jax_mma::arch
