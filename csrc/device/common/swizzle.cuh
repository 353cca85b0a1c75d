// The permutation of shared memory that spreads a column of a tile over the banks.
#pragma once

#include "common/arithmetic.cuh"

namespace jax_mma {

// Where byte `offset` of a tile with lines of kLineBytes really lies. The 16-byte vectors of a line
// are permuted so that the same vector of successive lines covers all banks.
template <uint32_t kLineBytes>
JAX_MMA_DEVICE uint32_t swizzle(uint32_t offset) {
  static_assert((kLineBytes & (kLineBytes - 1)) == 0);
  constexpr uint32_t kVectors = max(kLineBytes, 128) / 16;
  // The number of the line, or of the 128 bytes that shorter lines share, flips the vector's.
  const uint32_t flip = (offset / kVectors) & (min(kLineBytes, 256) - 16);
  return kLineBytes <= 16 ? offset : offset ^ flip;
}

}  // namespace jax_mma
