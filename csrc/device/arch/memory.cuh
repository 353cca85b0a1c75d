// Loads and stores that threads perform themselves.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

// A byte address in the shared window. In a cluster its upper bits hold the block's rank.
using SharedAddress = uint32_t;

// The start of the block's dynamic shared memory, aligned to 1024 bytes. The whole warp must call
// this. Without the shuffle the assembler rereads a slow special register in every loop iteration.
JAX_MMA_DEVICE SharedAddress shared_memory() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared_memory[];
  const auto start = static_cast<SharedAddress>(__cvta_generic_to_shared(dynamic_shared_memory));
  return __shfl_sync(~0u, start, 0);
}

// T is any trivial type of 1, 2, 4, 8 or 16 bytes, and the address is aligned to its size.
template <class T>
JAX_MMA_DEVICE T load_shared(SharedAddress address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

template <class T>
JAX_MMA_DEVICE void store_shared(SharedAddress address, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

// For memory that nothing writes while the kernel runs. T has 1, 2 or 4 bytes.
template <class T>
JAX_MMA_DEVICE T load_global(const T* address) {
  if constexpr (sizeof(T) == 1) {
    return bit_cast<T>(__ldg(reinterpret_cast<const uint8_t*>(address)));
  } else if constexpr (sizeof(T) == 2) {
    return bit_cast<T>(__ldg(reinterpret_cast<const uint16_t*>(address)));
  } else {
    return bit_cast<T>(__ldg(reinterpret_cast<const uint32_t*>(address)));
  }
}

template <class T>
JAX_MMA_DEVICE void store_global(T* address, T value) {
  *address = value;
}

// The warp loads the transpose of an 8x8 matrix of 16-bit elements. Lanes 0 to 7 each name one
// 16-byte row of it.
JAX_MMA_DEVICE uint32_t load_matrix_transposed(SharedAddress row) {
  uint32_t fragment;
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];"
               : "=r"(fragment)
               : "r"(row)
               : "memory");
  return fragment;
}

// The warp stores two 8x8 matrices of 16-bit elements. Lanes 0 to 7 name the 16-byte rows in memory
// of the first, and lanes 8 to 15 those of the second.
template <bool kTranspose>
JAX_MMA_DEVICE void store_matrices(SharedAddress row, uint32_t first, uint32_t second) {
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row),
                 "r"(first), "r"(second)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(first),
                 "r"(second)
                 : "memory");
  }
}

}  // namespace jax_mma::arch
