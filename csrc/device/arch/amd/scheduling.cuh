// Hints to the compiler.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

// NVIDIA's compiler needs a hint here to keep an address in one register. clang needs none.
template <class Address>
JAX_MMA_DEVICE Address as_base(Address address) {
  return address;
}

// Ends a scheduling region with kMmas MMAs. Nothing moves across its end, and within it three other
// instructions follow each MMA, which is how many issue while the shortest MMA runs. Left alone, or
// asked for this over a whole loop, clang bunches each kind of instruction together.
template <uint32_t kMmas>
JAX_MMA_DEVICE void interleave_mmas() {
  constexpr int kVector = 0x2, kScalar = 0x4, kMatrix = 0x8, kGlobalRead = 0x20, kSmem = 0x80;
#pragma unroll
  for (uint32_t i = 0; i < kMmas; ++i) {
    __builtin_amdgcn_sched_group_barrier(kMatrix, 1, 0);
    __builtin_amdgcn_sched_group_barrier(kVector | kScalar | kGlobalRead | kSmem, 3, 0);
  }
  __builtin_amdgcn_sched_barrier(0);
}

}  // namespace jax_mma::arch
