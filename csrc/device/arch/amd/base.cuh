// Function qualifiers, thread indices and synchronisation within a CTA. AMD's wave is called a warp
// here, its workgroup a CTA, and its compute unit an SM.
#pragma once

#include "integers.cuh"
#include "target.cuh"

#define JAX_MMA_DEVICE inline __attribute__((always_inline))

#define JAX_MMA_OFFSET_OF(Struct, member) __builtin_offsetof(Struct, member)

// Opens the definition of a kernel that takes one struct, `parameters`. The compiler fits the
// registers to the waves that each of a compute unit's four SIMDs then holds.
#define JAX_MMA_KERNEL(name, Parameters, threads, ctas_per_sm)                               \
  extern "C" __attribute__((                                                                 \
      amdgpu_kernel, visibility("protected"), amdgpu_flat_work_group_size(threads, threads), \
      amdgpu_waves_per_eu((threads / target::kWarpThreads * ctas_per_sm + 3) / 4))) void     \
  name(const Parameters parameters)

namespace jax_mma::arch {

constexpr uint32_t kWarpThreads = target::kWarpThreads;

template <class To, class From>
JAX_MMA_DEVICE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

JAX_MMA_DEVICE uint32_t thread_index() { return __builtin_amdgcn_workitem_id_x(); }
JAX_MMA_DEVICE uint32_t lane_index() { return thread_index() % kWarpThreads; }
JAX_MMA_DEVICE uint32_t cta_index() { return __builtin_amdgcn_workgroup_id_x(); }

// Moves a value into a scalar register, so that addresses derived from it stay in such registers.
JAX_MMA_DEVICE uint32_t same_in_all_lanes(uint32_t value) {
  return __builtin_amdgcn_readfirstlane(value);
}

JAX_MMA_DEVICE uint32_t warp_index() { return same_in_all_lanes(thread_index() / kWarpThreads); }

// The whole warp must call these two. The second gives lane 0 if the condition holds nowhere.
JAX_MMA_DEVICE uint32_t shuffle(uint32_t value, uint32_t from_lane) {
  return __builtin_amdgcn_ds_bpermute(from_lane * sizeof(value), value);
}
JAX_MMA_DEVICE uint32_t first_lane_where(bool condition) {
  const uint64_t lanes = __builtin_amdgcn_ballot_w64(condition);
  return lanes ? __builtin_ctzll(lanes) : 0;
}

JAX_MMA_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// This barrier orders only smem, so that loads from global memory stay in flight across it.
JAX_MMA_DEVICE void sync_cta() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

}  // namespace jax_mma::arch
