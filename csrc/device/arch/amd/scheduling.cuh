// Hints to the compiler.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

// This serves NVIDIA's compiler.
template <class Address>
JAX_MMA_DEVICE Address as_base(Address address) {
  return address;
}

// Puts it in a scalar register, so that addresses derived from it stay there.
JAX_MMA_DEVICE uint32_t same_in_all_lanes(uint32_t value) {
  return __builtin_amdgcn_readfirstlane(value);
}

// Ends a stretch of code with kProducts matrix instructions. Nothing moves across its end, and
// within it three others follow each of those, which is how many issue while the shortest one runs.
// Left alone, or asked for this over a whole loop, the compiler bunches each kind together.
template <uint32_t kProducts>
JAX_MMA_DEVICE void interleave_mmas() {
  constexpr int kVector = 0x2, kScalar = 0x4, kMatrix = 0x8, kGlobalRead = 0x20, kShared = 0x80;
#pragma unroll
  for (uint32_t i = 0; i < kProducts; ++i) {
    __builtin_amdgcn_sched_group_barrier(kMatrix, 1, 0);
    __builtin_amdgcn_sched_group_barrier(kVector | kScalar | kGlobalRead | kShared, 3, 0);
  }
  __builtin_amdgcn_sched_barrier(0);
}

}  // namespace jax_mma::arch
