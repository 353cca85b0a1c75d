// The host's version of csrc/device/arch/nvidia/tma.cuh.
#pragma once

#include "arch/memory.cuh"

namespace jax_mma::arch {

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct BoxOrigin {
  uint32_t column, line, matrix;

  // The hardware reads coordinates as signed.
  operator emulator::Coordinates() const { return bit_cast<emulator::Coordinates>(*this); }
};

using CachePolicy = uint64_t;

JAX_MMA_DEVICE CachePolicy cache_policy(bool evict_first) { return evict_first; }

JAX_MMA_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  emulator::prefetch_tensor_map(&map);
}

JAX_MMA_DEVICE void tma_load(SmemAddress destination, const TensorMap& map, BoxOrigin origin,
                             SmemAddress barrier, CachePolicy) {
  emulator::tma_load(destination, &map, origin, barrier);
}

JAX_MMA_DEVICE void tma_load_multicast(SmemAddress destination, const TensorMap& map,
                                       BoxOrigin origin, SmemAddress barrier, uint16_t ranks,
                                       CachePolicy) {
  emulator::tma_load_multicast(destination, &map, origin, barrier, ranks);
}

using emulator::fence_async_proxy;

JAX_MMA_DEVICE void tma_store(const TensorMap& map, BoxOrigin origin, SmemAddress source) {
  emulator::tma_store(&map, origin, source);
}

using emulator::tma_store_commit;

template <uint32_t kPending>
JAX_MMA_DEVICE void tma_store_wait_read() {
  emulator::tma_store_wait_read(kPending);
}

}  // namespace jax_mma::arch
