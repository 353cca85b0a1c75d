// Hints on the order of instructions. They emit nothing.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

enum class Unit {
  kMatrix = 0x8,
  kVector = 0x2,
  kGlobalRead = 0x20,
  kSharedRead = 0x100,
  kSharedWrite = 0x200
};

// Successive calls describe the order wanted for the code since the last fence.
template <Unit kUnit, uint32_t kCount>
JAX_MMA_DEVICE void schedule_next() {
  if constexpr (kCount > 0) __builtin_amdgcn_sched_group_barrier(int(kUnit), kCount, 0);
}

// No instruction moves across this.
JAX_MMA_DEVICE void schedule_fence() { __builtin_amdgcn_sched_barrier(0); }

}  // namespace jax_mma::arch
