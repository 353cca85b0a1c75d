// Loads and stores that threads perform themselves.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

// A byte address in the shared window. In a cluster its upper bits hold the CTA's rank.
using SmemAddress = uint32_t;

// The start of the CTA's dynamic shared memory, aligned to 1024 bytes. The whole warp must call
// this. Without the shuffle the assembler rereads a slow special register in every loop iteration.
JAX_MMA_DEVICE SmemAddress smem_start() {
  extern __shared__ __align__(1024) uint8_t dynamic_smem[];
  const auto start = static_cast<SmemAddress>(__cvta_generic_to_shared(dynamic_smem));
  return __shfl_sync(~0u, start, 0);
}

namespace detail {

template <uint32_t kBytes>
struct Bits;
// clang-format off
template <> struct Bits<1> { using Type = uint8_t; };
template <> struct Bits<2> { using Type = uint16_t; };
template <> struct Bits<4> { using Type = uint32_t; };
template <> struct Bits<8> { using Type = uint2; };
template <> struct Bits<16> { using Type = uint4; };
// clang-format on

template <class T>
using BitsOf = typename Bits<sizeof(T)>::Type;

}  // namespace detail

// T is any trivial type of 1, 2, 4, 8 or 16 bytes, and the address is aligned to its size.
template <class T>
JAX_MMA_DEVICE T load_smem(SmemAddress address) {
  return bit_cast<T>(*static_cast<const detail::BitsOf<T>*>(__cvta_shared_to_generic(address)));
}

template <class T>
JAX_MMA_DEVICE void store_smem(SmemAddress address, T value) {
  *static_cast<detail::BitsOf<T>*>(__cvta_shared_to_generic(address)) =
      bit_cast<detail::BitsOf<T>>(value);
}

// This is only for memory that nothing writes while the kernel runs.
template <class T>
JAX_MMA_DEVICE T load_global(const T* address) {
  return bit_cast<T>(__ldg(reinterpret_cast<const detail::BitsOf<T>*>(address)));
}

// Loads from `base + own_offset + lines * stride`, where only own_offset differs between lanes.
template <class T>
JAX_MMA_DEVICE T load_global(const uint8_t* base, uint32_t own_offset, uint32_t lines,
                             uint32_t stride) {
  const T* address;
  // If this were written in C++, the compiler would keep each product in two registers of its own.
  asm("mad.wide.u32 %0, %1, %2, %3;"
      : "=l"(address)
      : "r"(lines), "r"(stride), "l"(base + own_offset));
  return load_global(address);
}

template <class T>
JAX_MMA_DEVICE void store_global(T* address, T value) {
  *reinterpret_cast<detail::BitsOf<T>*>(address) = bit_cast<detail::BitsOf<T>>(value);
}

// The warp loads kCount 8x8 matrices of 16-bit elements, or their transposes. Lanes 8i to 8i + 7
// name the 16-byte rows of matrix i.
template <uint32_t kCount, bool kTranspose>
JAX_MMA_DEVICE void load_matrices(uint32_t* fragments, SmemAddress row) {
#define JAX_MMA_LDMATRIX(count, operands, ...)                                           \
  if constexpr (kCount == count && kTranspose) {                                         \
    asm volatile("ldmatrix.sync.aligned.m8n8.x" #count ".trans.shared.b16 " operands ";" \
                 : __VA_ARGS__                                                           \
                 : "r"(row)                                                              \
                 : "memory");                                                            \
  } else if constexpr (kCount == count) {                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x" #count ".shared.b16 " operands ";"       \
                 : __VA_ARGS__                                                           \
                 : "r"(row)                                                              \
                 : "memory");                                                            \
  }
  static_assert(kCount == 1 || kCount == 2 || kCount == 4);
  JAX_MMA_LDMATRIX(1, "{%0}, [%1]", "=r"(fragments[0]))
  JAX_MMA_LDMATRIX(2, "{%0, %1}, [%2]", "=r"(fragments[0]), "=r"(fragments[1]))
  JAX_MMA_LDMATRIX(4, "{%0, %1, %2, %3}, [%4]", "=r"(fragments[0]), "=r"(fragments[1]),
                   "=r"(fragments[2]), "=r"(fragments[3]))
#undef JAX_MMA_LDMATRIX
}

JAX_MMA_DEVICE uint32_t load_matrix_transposed(SmemAddress row) {
  uint32_t fragment;
  load_matrices<1, true>(&fragment, row);
  return fragment;
}

// The reverse of load_matrices.
template <uint32_t kCount, bool kTranspose>
JAX_MMA_DEVICE void store_matrices(const uint32_t* fragments, SmemAddress row) {
#define JAX_MMA_STMATRIX(count, operands, ...)                                             \
  if constexpr (kCount == count && kTranspose) {                                           \
    asm volatile("stmatrix.sync.aligned.m8n8.x" #count ".trans.shared.b16 [%0], " operands \
                 ";" ::"r"(row),                                                           \
                 __VA_ARGS__                                                               \
                 : "memory");                                                              \
  } else if constexpr (kCount == count) {                                                  \
    asm volatile("stmatrix.sync.aligned.m8n8.x" #count ".shared.b16 [%0], " operands       \
                 ";" ::"r"(row),                                                           \
                 __VA_ARGS__                                                               \
                 : "memory");                                                              \
  }
  static_assert(kCount == 2 || kCount == 4);
  JAX_MMA_STMATRIX(2, "{%1, %2}", "r"(fragments[0]), "r"(fragments[1]))
  JAX_MMA_STMATRIX(4, "{%1, %2, %3, %4}", "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]),
                   "r"(fragments[3]))
#undef JAX_MMA_STMATRIX
}

}  // namespace jax_mma::arch
