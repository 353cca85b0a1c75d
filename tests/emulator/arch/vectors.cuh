// The host's version of csrc/device/arch/amd/vectors.cuh. Only the sizes matter.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

enum class Half : uint16_t {};
enum class StorageHalf : uint16_t {};
enum class BrainFloat : uint16_t {};

template <class Element, uint32_t kCount>
struct Vector {
  Element elements[kCount];
};

}  // namespace jax_mma::arch
