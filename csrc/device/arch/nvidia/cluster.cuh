// Thread-block clusters: CTAs that run together and can reach each other's shared memory.
#pragma once

#include "arch/memory.cuh"

namespace jax_mma::arch {

JAX_MMA_DEVICE uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Waits for every thread of the cluster. It has no fence, which would take hundreds of cycles. So
// it passes on only what fence_mbarrier_init has released, and that the accesses to smem before the
// thread's last sync_threads are complete.
JAX_MMA_DEVICE void sync_cluster_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait.acquire;" ::: "memory");
}

// The same place in the shared memory of CTA `rank`.
JAX_MMA_DEVICE SmemAddress map_to_cta(SmemAddress address, uint32_t rank) {
  SmemAddress mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

struct alignas(16) Words4 {
  uint32_t word[4];
};

// `address` and `barrier` come from map_to_cta, for one CTA. The bytes count towards the barrier,
// like those of a TMA load.
JAX_MMA_DEVICE void store_to_cluster(SmemAddress address, Words4 words, SmemAddress barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),
      "r"(words.word[0]), "r"(words.word[1]), "r"(words.word[2]), "r"(words.word[3]), "r"(barrier)
      : "memory");
}

}  // namespace jax_mma::arch
