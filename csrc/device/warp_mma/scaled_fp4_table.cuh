// Converts a group's fp4 codes to scaled bf16 values on AMD targets that cannot widen fp4.
//
// The codes have only eight magnitudes. Those are scaled once for the group, just as any code would
// be, and a byte permutation then looks up four codes at once: once for the low bytes of the
// results, and once for the high ones.
#pragma once

#include "warp_mma/scaled_codes.cuh"
#include "warp_mma/words.cuh"

namespace jax_mma {

template <class Config>
class ScaledFp4Table {
 public:
  static constexpr uint32_t kFillOps = 2;

  // Scales four of the magnitudes, which takes about as long as looking up four codes.
  JAX_MMA_DEVICE void fill(uint32_t op, float factor) {
    constexpr Pair<float> kMagnitudes[kFillOps][2] = {{{0, 0.5f}, {1, 1.5f}}, {{2, 3}, {4, 6}}};
    const uint32_t first = scaled_floats<Config>(kMagnitudes[op][0], factor).halves;
    const uint32_t second = scaled_floats<Config>(kMagnitudes[op][1], factor).halves;
    low_bytes_[op] = arch::permute_bytes(first, second, 0x6420);
    high_bytes_[op] = arch::permute_bytes(first, second, 0x7531);
  }

  // The low nibble of each byte is a code.
  JAX_MMA_DEVICE Array<Pair<bf16>, 2> look_up(uint32_t codes) const {
    const uint32_t magnitudes = codes & 0x07070707, signs = codes << 4 & 0x80808080;
    const uint32_t low = arch::look_up_bytes(low_bytes_[0], low_bytes_[1], magnitudes);
    uint32_t high = arch::look_up_bytes(high_bytes_[0], high_bytes_[1], magnitudes);
    // An MX scale is never negative. One instruction can mask and set bits, but none mask and flip.
    high = is_same_v<typename Config::AScales::Element, e8m0> ? high | signs : high ^ signs;
    return {Pair<bf16>{arch::permute_bytes(low, high, 0x5140)},
            Pair<bf16>{arch::permute_bytes(low, high, 0x7362)}};
  }

 private:
  Words<2> low_bytes_, high_bytes_;
};

}  // namespace jax_mma
