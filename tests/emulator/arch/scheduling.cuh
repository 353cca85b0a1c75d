// The host's version of arch/scheduling.cuh.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

template <class Address>
JAX_MMA_DEVICE Address as_base(Address address) {
  return address;
}

JAX_MMA_DEVICE uint32_t same_in_all_lanes(uint32_t value) { return value; }

template <uint32_t kProducts>
JAX_MMA_DEVICE void interleave_mmas() {}

}  // namespace jax_mma::arch
