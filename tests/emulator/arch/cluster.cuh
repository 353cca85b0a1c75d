// The host's version of csrc/device/arch/nvidia/cluster.cuh.
#pragma once

#include "arch/memory.cuh"

namespace jax_mma::arch {

using emulator::cluster_rank;
using emulator::map_to_cta;
using emulator::sync_cluster;
using emulator::sync_cluster_relaxed;

struct alignas(16) Words4 {
  uint32_t word[4];
};

JAX_MMA_DEVICE Words4 load_from_cluster(SmemAddress address) {
  Words4 loaded;
  emulator::load_from_cluster(address, &loaded, sizeof(loaded));
  return loaded;
}

}  // namespace jax_mma::arch
