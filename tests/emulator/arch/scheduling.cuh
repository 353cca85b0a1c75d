// The host's version of arch/scheduling.cuh.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

template <class Address>
JAX_MMA_DEVICE Address as_base(Address address) {
  return address;
}

template <uint32_t kMmas>
JAX_MMA_DEVICE void interleave_mmas() {}

}  // namespace jax_mma::arch
