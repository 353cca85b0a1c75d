// Ordering of wgmmas, and register budgets. The wgmma itself is rendered from the catalog into
// "instruction.cuh". All four warps of a warpgroup call each function here.
#pragma once

#include "arch/memory.cuh"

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

// The assembler never sees those fences. This is a real use of `value`, before which it cannot give
// the register to anything else. Nothing reads the word at `sink`.
JAX_MMA_DEVICE void keep_register(uint32_t value, SmemAddress sink) {
  asm volatile("st.volatile.shared.u32 [%0], %1;" ::"r"(sink), "r"(value) : "memory");
}

// The assembler works out simple addresses anew wherever they are used, even in a
// loop. It cannot do that with the result of a shuffle, which therefore stays in a register.
JAX_MMA_DEVICE uint32_t computed_once(uint32_t value) { return shuffle(value, lane_index()); }

// The same for a constant, which the assembler must not recognise as being the same in all lanes.
JAX_MMA_DEVICE uint32_t constant_in_register(uint32_t constant) {
  return shuffle(lane_index() < 2 ? constant : 0, lane_index() % 2);
}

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
