// Converts a weight's codes to bf16 together with their group's scale, so that the sums need no
// promotion. A target that cannot round to bf16 gets only products that bf16 holds exactly.
#pragma once

#include "common/group_scales.cuh"

namespace jax_mma {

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
    const Pair<float> values = as_floats(Pair<Wide>{widen_pair<Wide>(codes, group.adjustment)});
    // A multiply-add reads f16 as it is, where a multiplication would need a conversion.
    return {repack_exactly<bf16>(
        Pair<float>{fmaf(values.first, group.factor, 0), fmaf(values.second, group.factor, 0)})};
  }
}

}  // namespace jax_mma
