// The host's version of csrc/device/arch/nvidia/warpgroup.cuh.
#pragma once

#include "arch/memory.cuh"

namespace jax_mma::arch {

constexpr uint32_t kWarpgroupThreads = 128;

using emulator::wgmma_commit;
using emulator::wgmma_fence;

template <uint32_t kPending>
JAX_MMA_DEVICE void wgmma_wait() {
  emulator::wgmma_wait(kPending);
}

// The machine finds accumulators in memory, so that is where they are pinned.
template <class T>
  requires(sizeof(T) == 4)
JAX_MMA_DEVICE void fence_operand(T& value) {
  asm volatile("" ::"r"(&value) : "memory");
}

JAX_MMA_DEVICE void keep_register(uint32_t, SmemAddress) {}
JAX_MMA_DEVICE uint32_t constant_in_register(uint32_t constant) { return shuffle(constant, 0); }
JAX_MMA_DEVICE uint32_t computed_once(uint32_t value) { return shuffle(value, lane_index()); }

template <uint32_t kRegisters>
JAX_MMA_DEVICE void dealloc_registers() {
  emulator::dealloc_registers(kRegisters);
}

template <uint32_t kRegisters>
JAX_MMA_DEVICE void alloc_registers() {
  emulator::alloc_registers(kRegisters);
}

}  // namespace jax_mma::arch
