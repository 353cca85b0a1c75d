// The host's version of csrc/device/arch/nvidia/cluster.cuh.
#pragma once

#include "arch/memory.cuh"

namespace jax_mma::arch {

using emulator::cluster_rank;
using emulator::map_to_cta;
using emulator::sync_cluster;  // for the tests of the emulator itself
using emulator::sync_cluster_relaxed;

struct alignas(16) Words4 {
  uint32_t word[4];
};

JAX_MMA_DEVICE void store_to_cluster(SmemAddress address, Words4 words, SmemAddress barrier) {
  emulator::store_to_cluster(address, &words, sizeof(words), barrier);
}

}  // namespace jax_mma::arch
