// The host's version of csrc/device/arch/nvidia/async_copy.cuh.
#pragma once

#include "arch/memory.cuh"

namespace jax_mma::arch {

using emulator::copy_async;
using emulator::copy_async_commit;

template <uint32_t kPending>
JAX_MMA_DEVICE void copy_async_wait() {
  emulator::copy_async_wait(kPending);
}

}  // namespace jax_mma::arch
