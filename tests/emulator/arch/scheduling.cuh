// The host's version of arch/scheduling.cuh.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

template <uint32_t kProducts>
JAX_MMA_DEVICE void interleave_products() {}

}  // namespace jax_mma::arch
