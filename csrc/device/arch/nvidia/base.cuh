// Function qualifiers, thread indices and synchronisation within a CTA.
#pragma once

#include "integers.cuh"
#include "target.cuh"

#define JAX_MMA_DEVICE __device__ __forceinline__

// NVRTC has no offsetof, but its front end can take an address as a constant.
#define JAX_MMA_OFFSET_OF(Struct, member) __INTADDR__(&static_cast<Struct*>(nullptr)->member)

// Opens the definition of a kernel that takes one struct, `parameters`. The launch bounds also fix
// the register count at entry, without which the assembler drops `setmaxnreg`.
#define JAX_MMA_KERNEL(name, Parameters, threads, ctas_per_sm) \
  extern "C" __global__ __launch_bounds__(                     \
      threads, ctas_per_sm) void name(const __grid_constant__ Parameters parameters)

namespace jax_mma::arch {

constexpr uint32_t kWarpThreads = target::kWarpThreads;

template <class To, class From>
JAX_MMA_DEVICE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

JAX_MMA_DEVICE uint32_t thread_index() { return threadIdx.x; }
JAX_MMA_DEVICE uint32_t lane_index() { return threadIdx.x % kWarpThreads; }
JAX_MMA_DEVICE uint32_t cta_index() { return blockIdx.x; }
JAX_MMA_DEVICE uint32_t cta_count() { return gridDim.x; }

// Only AMD's compiler needs this hint, to move a value into a scalar register.
JAX_MMA_DEVICE uint32_t same_in_all_lanes(uint32_t value) { return value; }

// The whole warp must call this. The shuffle tells the compiler that all lanes agree, so that
// addresses derived from the index stay in uniform registers.
JAX_MMA_DEVICE uint32_t warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarpThreads, 0); }

// The whole warp must call these two. The second gives lane 0 if the condition holds nowhere.
JAX_MMA_DEVICE uint32_t shuffle(uint32_t value, uint32_t from_lane) {
  return __shfl_sync(~0u, value, from_lane);
}
JAX_MMA_DEVICE uint32_t first_lane_where(bool condition) {
  return __clz(__brev(__ballot_sync(~0u, condition))) % kWarpThreads;
}

// True in exactly one lane. The whole warp must call this.
JAX_MMA_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

JAX_MMA_DEVICE void sync_warp() { __syncwarp(); }
JAX_MMA_DEVICE void sync_cta() { __syncthreads(); }

// Waits until `threads` threads, in whole warps, have reached hardware barrier `id` (0 to 15).
JAX_MMA_DEVICE void sync_threads(uint32_t id, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace jax_mma::arch
