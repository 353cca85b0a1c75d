// Ordering of wgmmas, and register budgets. The wgmma itself is rendered from the catalog into
// "instruction.cuh". All four warps of a warpgroup call each function here.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

constexpr uint32_t kWarpgroupThreads = 128;

// Call this between ordinary code that touches a wgmma's registers and the wgmma.
JAX_MMA_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

JAX_MMA_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending committed groups are in flight.
template <uint32_t kPending>
JAX_MMA_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// These emit nothing. They keep the compiler from moving a use of `value` across a fence or a wait.
JAX_MMA_DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
JAX_MMA_DEVICE void fence_operand(int32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
JAX_MMA_DEVICE void fence_operand(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <uint32_t kRegisters>
JAX_MMA_DEVICE void dealloc_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Waits until other warpgroups have given up enough registers.
template <uint32_t kRegisters>
JAX_MMA_DEVICE void alloc_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace jax_mma::arch
