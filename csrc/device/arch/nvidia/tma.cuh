// The tensor memory accelerator: asynchronous copies of boxes of a three-dimensional tensor.
#pragma once

#include "arch/memory.cuh"

namespace jax_mma::arch {

// Filled by cuTensorMapEncodeTiled on the host.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// The first element of a box, from the contiguous dimension outwards.
struct BoxOrigin {
  uint32_t column, line, matrix;
};

using CachePolicy = uint64_t;

JAX_MMA_DEVICE CachePolicy cache_policy(bool evict_first) {
  CachePolicy policy;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

JAX_MMA_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Elements outside the tensor arrive as zeros, and the whole box counts towards `barrier`.
JAX_MMA_DEVICE void tma_load(SmemAddress destination, const TensorMap& map, BoxOrigin origin,
                             SmemAddress barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(origin.column), "r"(origin.line), "r"(origin.matrix), "r"(barrier), "l"(policy)
      : "memory");
}

// The same load into every CTA whose rank is set in `ranks`, each with its own barrier.
JAX_MMA_DEVICE void tma_load_multicast(SmemAddress destination, const TensorMap& map,
                                       BoxOrigin origin, SmemAddress barrier, uint16_t ranks,
                                       CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
          destination),
      "l"(&map), "r"(origin.column), "r"(origin.line), "r"(origin.matrix), "r"(barrier), "h"(ranks),
      "l"(policy)
      : "memory");
}

// Makes this thread's shared-memory stores visible to copies and wgmmas issued after the next
// barrier.
JAX_MMA_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Elements outside the tensor are skipped.
JAX_MMA_DEVICE void tma_store(const TensorMap& map, BoxOrigin origin, SmemAddress source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(origin.column), "r"(origin.line), "r"(origin.matrix), "r"(source)
      : "memory");
}

JAX_MMA_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups still read shared memory.
template <uint32_t kPending>
JAX_MMA_DEVICE void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace jax_mma::arch
