// The host's version of csrc/device/arch/nvidia/mbarrier.cuh.
#pragma once

#include "arch/memory.cuh"

namespace jax_mma::arch {

constexpr uint32_t kMbarrierBytes = 8;

using emulator::mbarrier_arrive;
using emulator::mbarrier_arrive_expecting;
using emulator::mbarrier_init;
using emulator::mbarrier_wait;

JAX_MMA_DEVICE void fence_mbarrier_init() {
  emulator::fence_async_proxy();
  emulator::fence_mbarrier_init();
}

}  // namespace jax_mma::arch
