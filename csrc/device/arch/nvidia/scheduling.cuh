// Hints to the compiler. They emit nothing.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

// An address to which constants will be added. Left alone, the compiler adds each of them to the
// part that a loop does not change, and keeps every such sum in a register.
JAX_MMA_DEVICE uint32_t as_base(uint32_t address) {
  asm("" : "+r"(address));
  return address;
}

JAX_MMA_DEVICE const uint8_t* as_base(const uint8_t* address) {
  asm("" : "+l"(address));
  return address;
}

// clang needs a hint on AMD to interleave MMAs with other work. NVIDIA's assembler needs none.
template <uint32_t kMmas>
JAX_MMA_DEVICE void interleave_mmas() {}

}  // namespace jax_mma::arch
