// Two values at a time, which is how operands are converted.
#pragma once

#include "common/numbers.cuh"

namespace jax_mma {

// Two neighbours along K, each at the bottom of one half of the register. The bits above them are
// arbitrary, which saves a mask wherever conversion masks anyway.
template <class Element>
struct Pair {
  uint32_t halves;
};

template <>
struct Pair<float> {
  float first, second;
};

template <>
struct Pair<double> {
  double first, second;
};

template <class T>
JAX_MMA_DEVICE Pair<float> as_floats(Pair<T> pair) {
  if constexpr (is_same_v<T, float>) {
    return pair;
  } else if constexpr (is_same_v<T, bf16>) {
    // If this were a shift, clang would round a pair's first value a second time.
    return {arch::bit_cast<float>(arch::permute_bytes(pair.halves, 0, 0x1044)),
            arch::bit_cast<float>(pair.halves & 0xFFFF0000)};
  } else {
    return {arch::to_float(T{static_cast<uint16_t>(pair.halves)}),
            arch::to_float(T{static_cast<uint16_t>(pair.halves >> 16)})};
  }
}

// Truncates two floats to bf16.
JAX_MMA_DEVICE uint32_t upper_halves(Pair<float> pair) {
  return arch::permute_bytes(arch::bit_cast<uint32_t>(pair.first),
                             arch::bit_cast<uint32_t>(pair.second), 0x7632);
}

template <class To, class From>
JAX_MMA_DEVICE uint32_t repack(Pair<From> pair) {
  if constexpr (is_same_v<To, From>) {
    return pair.halves;
  } else {
    const Pair<float> floats = as_floats(pair);
    return arch::pack<To>(floats.first, floats.second);
  }
}

// Like repack, but cheaper on some targets, for values that To holds exactly.
template <class To, class From>
JAX_MMA_DEVICE uint32_t repack_exactly(Pair<From> pair) {
  if constexpr (is_same_v<To, bf16> && !target::kRoundsToBf16) {
    return upper_halves(as_floats(pair));
  } else {
    return repack<To>(pair);
  }
}

}  // namespace jax_mma
