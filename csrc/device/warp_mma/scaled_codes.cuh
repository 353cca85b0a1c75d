// Converts a weight's codes to bf16 together with their group's scale, so that the sums need no
// promotion. Config::kRoundsCodes says whether bf16 may be too short for the products.
#pragma once

#include "common/group_scales.cuh"

namespace jax_mma {

// Two products of finite codes and a factor, rounded to nearest even without an instruction for it.
JAX_MMA_DEVICE uint32_t round_products(Pair<float> codes, float factor) {
  // The carry from a NaN's payload could reach its sign. The products inherit this harmless one.
  factor = factor == factor ? factor : arch::bit_cast<float>(0x7FC00000);
  const auto rounded = [&](float code) {
    return arch::bit_cast<float>(with_bf16_carry(fmaf(code, factor, 0)));
  };
  return upper_halves({rounded(codes.first), rounded(codes.second)});
}

// For a target that has no arithmetic in bf16.
template <class Config>
JAX_MMA_DEVICE Pair<bf16> scaled_floats(Pair<float> codes, float factor) {
  if constexpr (Config::kRoundsCodes && !target::kRoundsToBf16) {
    return {round_products(codes, factor)};
  } else {
    // A multiply-add reads f16 as it is, where a multiplication would need a conversion.
    return {repack_exactly<bf16>(
        Pair<float>{fmaf(codes.first, factor, 0), fmaf(codes.second, factor, 0)})};
  }
}

template <class Config, class From>
JAX_MMA_DEVICE Pair<bf16> scaled_codes(Pair<From> codes,
                                       typename RowScales<typename Config::AScales>::Group group) {
  using Scales = typename Config::AScales;
  // With a further power folded in, the factor could be too small for the instruction's exponent.
  constexpr bool kIsMxScale = is_same_v<typename Scales::Element, e8m0> && !Config::kFoldsTerms;
  if constexpr (is_same_v<From, e2m1> && target::kWidensFp4 && kIsMxScale) {
    return {widen_fp4<bf16>(codes, group.factor)};
  } else if constexpr (target::kComputesInBf16) {
    return {RowScales<Scales>::scaled({widen_pair<bf16>(codes, group.adjustment)}, group.factor)};
  } else {
    // Both types hold every code. The target widens to this one with fewer instructions.
    using Wide = conditional_t<kWidensInHardware<From>, bf16, f16>;
    static_assert(kBitsOf<From> < 8 || !Config::kRoundsCodes || target::kRoundsToBf16,
                  "wider codes could be NaN");
    return scaled_floats<Config>(as_floats(Pair<Wide>{widen_pair<Wide>(codes, group.adjustment)}),
                                 group.factor);
  }
}

}  // namespace jax_mma
