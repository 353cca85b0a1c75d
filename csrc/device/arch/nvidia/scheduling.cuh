// Hints on the order of instructions. NVIDIA's assembler takes none.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

enum class Unit { kMatrix, kVector, kGlobalRead, kSharedRead, kSharedWrite };

template <Unit kUnit, uint32_t kCount>
JAX_MMA_DEVICE void schedule_next() {}

JAX_MMA_DEVICE void schedule_fence() {}

}  // namespace jax_mma::arch
