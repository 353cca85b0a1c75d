// Thread-block clusters: CTAs that run together and can reach each other's shared memory.
#pragma once

#include "arch/memory.cuh"

namespace jax_mma::arch {

JAX_MMA_DEVICE uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Waits for every thread of the cluster, and makes their earlier writes visible.
JAX_MMA_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// The same barrier, without the fence that makes this thread's writes visible. It passes on only
// what fence_mbarrier_init has released, and that this thread's remote loads have returned.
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

// `address` comes from map_to_cta.
JAX_MMA_DEVICE Words4 load_from_cluster(SmemAddress address) {
  Words4 loaded;
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(loaded.word[0]), "=r"(loaded.word[1]), "=r"(loaded.word[2]),
                 "=r"(loaded.word[3])
               : "r"(address)
               : "memory");
  return loaded;
}

}  // namespace jax_mma::arch
