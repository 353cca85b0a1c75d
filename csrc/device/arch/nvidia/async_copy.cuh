// Copies of 16 bytes from global to shared memory that bypass the registers. From sm_80 on.
#pragma once

#include "arch/memory.cuh"

namespace jax_mma::arch {

// If the source is not `present`, zeros arrive and nothing is read.
JAX_MMA_DEVICE void copy_async(SmemAddress destination, const void* source, bool present) {
  // A size in place of the predicate would cost several instructions for each copy.
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      "cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(destination),
      "l"(source), "r"(uint32_t{present})
      : "memory");
}

JAX_MMA_DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <uint32_t kPending>
JAX_MMA_DEVICE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jax_mma::arch
