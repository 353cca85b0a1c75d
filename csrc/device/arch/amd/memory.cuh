// Loads and stores. T is any trivial type of 1, 2, 4, 8 or 16 bytes, aligned to its size.
#pragma once

#include "arch/vectors.cuh"

namespace jax_mma::arch {

// A byte address in the local data share.
using SmemAddress = uint32_t;

namespace detail {

// Only built-in types can be read from a named address space.
template <uint32_t kBytes>
struct Bits {
  using Type = Vector<uint32_t, kBytes / 4>;
};
template <>
struct Bits<2> {
  using Type = uint16_t;
};
template <>
struct Bits<1> {
  using Type = uint8_t;
};

template <class T>
using InSmem = __attribute__((address_space(3), may_alias)) typename Bits<sizeof(T)>::Type;
template <class T>
using InGlobal = __attribute__((address_space(1), may_alias)) typename Bits<sizeof(T)>::Type;

extern "C" __attribute__((address_space(3), aligned(16))) uint8_t dynamic_smem[];

}  // namespace detail

// Addresses count from the start of the CTA's dynamic smem.
JAX_MMA_DEVICE SmemAddress smem_start() { return 0; }

template <class T>
JAX_MMA_DEVICE T load_smem(SmemAddress address) {
  return bit_cast<T>(*(const detail::InSmem<T>*)(detail::dynamic_smem + address));
}

template <class T>
JAX_MMA_DEVICE void store_smem(SmemAddress address, T value) {
  *(detail::InSmem<T>*)(detail::dynamic_smem + address) =
      bit_cast<typename detail::Bits<sizeof(T)>::Type>(value);
}

template <class T>
JAX_MMA_DEVICE T load_global(const T* address) {
  return bit_cast<T>(*(const detail::InGlobal<T>*)address);
}

// Loads from `base + own_offset + lines * stride`, where only own_offset differs between lanes. A
// buffer load adds those up itself, so addresses cost no vector instructions. T has 2 bytes or
// more.
template <class T>
JAX_MMA_DEVICE T load_global(const uint8_t* base, uint32_t own_offset, uint32_t lines,
                             uint32_t stride) {
  const uint32_t common_offset = lines * stride;
  constexpr uint32_t kRawBufferFlags = kWarpThreads == 64 ? 0x00020000 : 0x31004000;
  const auto buffer = __builtin_amdgcn_make_buffer_rsrc((void*)base, 0, ~0u, kRawBufferFlags);
  if constexpr (sizeof(T) == 2) {
    return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b16(buffer, own_offset, common_offset, 0));
  } else if constexpr (sizeof(T) == 4) {
    return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b32(buffer, own_offset, common_offset, 0));
  } else if constexpr (sizeof(T) == 8) {
    return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b64(buffer, own_offset, common_offset, 0));
  } else {
    return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b128(buffer, own_offset, common_offset, 0));
  }
}

template <class T>
JAX_MMA_DEVICE void store_global(T* address, T value) {
  *(detail::InGlobal<T>*)address = bit_cast<typename detail::Bits<sizeof(T)>::Type>(value);
}

// This is never defined, because target::kLoadsMatrices is false.
template <uint32_t kCount, bool kTranspose>
void load_matrices(uint32_t* fragments, SmemAddress row);

}  // namespace jax_mma::arch
