// The host's version of csrc/device/arch/*/memory.cuh.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

using SmemAddress = uint32_t;

JAX_MMA_DEVICE SmemAddress smem_start() {
  // NVIDIA's has a shuffle, so that the whole warp must be here.
  if (emulator::kProcessor.sm) warp_index();
  return emulator::smem_start();
}

template <class T>
constexpr bool kIsOneAccess = sizeof(T) <= 16 && (sizeof(T) & (sizeof(T) - 1)) == 0;

template <class T>
  requires kIsOneAccess<T>
JAX_MMA_DEVICE T load_smem(SmemAddress address) {
  T value;
  emulator::load_smem(address, &value, sizeof(T));
  return value;
}

template <class T>
  requires kIsOneAccess<T>
JAX_MMA_DEVICE void store_smem(SmemAddress address, T value) {
  emulator::store_smem(address, &value, sizeof(T));
}

template <class T>
  requires kIsOneAccess<T>
JAX_MMA_DEVICE T load_global(const T* address) {
  T value;
  emulator::load_global(address, &value, sizeof(T));
  return value;
}

template <class T>
JAX_MMA_DEVICE T load_global(const uint8_t* base, uint32_t own_offset, uint32_t lines,
                             uint32_t stride) {
  return load_global(reinterpret_cast<const T*>(base + own_offset + lines * stride));
}

template <class T>
  requires kIsOneAccess<T>
JAX_MMA_DEVICE void store_global(T* address, T value) {
  emulator::store_global(address, &value, sizeof(T));
}

template <uint32_t kCount, bool kTranspose>
  requires(kCount == 1 || kCount == 2 || kCount == 4)
JAX_MMA_DEVICE void load_matrices(uint32_t* fragments, SmemAddress row) {
  emulator::load_matrices(row, fragments, kCount, kTranspose);
}

JAX_MMA_DEVICE uint32_t load_matrix_transposed(SmemAddress row) {
  uint32_t fragment;
  load_matrices<1, true>(&fragment, row);
  return fragment;
}

template <uint32_t kCount, bool kTranspose>
  requires(kCount == 2 || kCount == 4)
JAX_MMA_DEVICE void store_matrices(const uint32_t* fragments, SmemAddress row) {
  emulator::store_matrices(row, const_cast<uint32_t*>(fragments), kCount, kTranspose);
}

}  // namespace jax_mma::arch
