// Barriers in shared memory that count both arrivals and the bytes of asynchronous copies.
#pragma once

#include "arch/memory.cuh"

namespace jax_mma::arch {

constexpr uint32_t kMbarrierBytes = 8;

JAX_MMA_DEVICE void mbarrier_init(SmemAddress barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Call this between mbarrier_init and the synchronisation that hands the barriers to other threads.
JAX_MMA_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// Arrives once, and makes the phase also wait for `bytes` bytes of copies.
JAX_MMA_DEVICE void mbarrier_arrive_expecting(SmemAddress barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// `barrier` comes from map_to_cta, and may lie in any CTA of the cluster.
JAX_MMA_DEVICE void mbarrier_arrive(SmemAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Waits until the phase with this parity is complete. A new barrier counts parity 1 as complete.
JAX_MMA_DEVICE void mbarrier_wait(SmemAddress barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

}  // namespace jax_mma::arch
