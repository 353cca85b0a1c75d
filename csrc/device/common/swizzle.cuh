// The permutation of shared memory that spreads a column of a tile over the banks.
#pragma once

#include "common/arithmetic.cuh"

namespace jax_mma {

// Where byte `offset` of a tile with lines of kLineBytes really lies. The 16-byte pieces of a line
// are permuted so that one piece of successive lines covers all banks.
template <uint32_t kLineBytes>
JAX_MMA_DEVICE uint32_t swizzle(uint32_t offset) {
  static_assert((kLineBytes & (kLineBytes - 1)) == 0);
  constexpr uint32_t kPiecesPerTurn = max(kLineBytes, 128) / 16;
  return kLineBytes <= 16 ? offset
                          : offset ^ (offset / kPiecesPerTurn & (min(kLineBytes, 256) - 16));
}

}  // namespace jax_mma
