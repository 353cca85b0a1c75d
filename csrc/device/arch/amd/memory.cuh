// Loads and stores. T is any trivial type of 1, 2, 4, 8 or 16 bytes, aligned to its size.
#pragma once

#include "arch/vectors.cuh"

namespace jax_mma::arch {

// A byte address in the local data share.
using SharedAddress = uint32_t;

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
using InShared = __attribute__((address_space(3), may_alias)) typename Bits<sizeof(T)>::Type;
template <class T>
using InGlobal = __attribute__((address_space(1), may_alias)) typename Bits<sizeof(T)>::Type;

extern "C" __attribute__((address_space(3), aligned(16))) uint8_t dynamic_shared_memory[];

}  // namespace detail

// Addresses count from the start of the block's dynamic shared memory.
JAX_MMA_DEVICE SharedAddress shared_memory() { return 0; }

template <class T>
JAX_MMA_DEVICE T load_shared(SharedAddress address) {
  return bit_cast<T>(*(const detail::InShared<T>*)(detail::dynamic_shared_memory + address));
}

template <class T>
JAX_MMA_DEVICE void store_shared(SharedAddress address, T value) {
  *(detail::InShared<T>*)(detail::dynamic_shared_memory + address) =
      bit_cast<typename detail::Bits<sizeof(T)>::Type>(value);
}

template <class T>
JAX_MMA_DEVICE T load_global(const T* address) {
  return bit_cast<T>(*(const detail::InGlobal<T>*)address);
}

template <class T>
JAX_MMA_DEVICE void store_global(T* address, T value) {
  *(detail::InGlobal<T>*)address = bit_cast<typename detail::Bits<sizeof(T)>::Type>(value);
}

}  // namespace jax_mma::arch
