// The host's version of csrc/device/arch/*/base.cuh.
#pragma once

#include "arch/builtins.cuh"
#include "integers.cuh"
#include "machine/processor.h"

#define JAX_MMA_DEVICE inline

#define JAX_MMA_OFFSET_OF(Struct, member) __builtin_offsetof(Struct, member)

// The parameter is passed by reference, which is what __grid_constant__ amounts to.
#define JAX_MMA_KERNEL(name, Parameters, threads, ctas_per_sm)                                \
  static void name##_body(const Parameters& parameters);                                      \
  extern "C" [[gnu::visibility("default")]] const ::jax_mma::emulator::Kernel name{           \
      ::jax_mma::emulator::kProcessor,                                                        \
      [](const void* parameter) { name##_body(*static_cast<const Parameters*>(parameter)); }, \
      sizeof(Parameters), threads, ctas_per_sm};                                              \
  static void name##_body(const Parameters& parameters)

namespace jax_mma::arch {

constexpr uint32_t kWarpThreads = emulator::kProcessor.warp_threads;

template <class To, class From>
JAX_MMA_DEVICE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

using emulator::cta_count;
using emulator::cta_index;
using emulator::elect_one;
using emulator::first_lane_where;
using emulator::shuffle;
using emulator::sync_cta;
using emulator::sync_threads;
using emulator::sync_warp;
using emulator::thread_index;
using emulator::warp_index;

JAX_MMA_DEVICE uint32_t same_in_all_lanes(uint32_t value) { return value; }
JAX_MMA_DEVICE uint32_t lane_index() { return thread_index() % kWarpThreads; }

}  // namespace jax_mma::arch
