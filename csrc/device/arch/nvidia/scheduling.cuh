// Hints on the order of instructions. NVIDIA's assembler takes none.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

template <uint32_t kProducts>
JAX_MMA_DEVICE void interleave_products() {}

}  // namespace jax_mma::arch
