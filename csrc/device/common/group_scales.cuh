// The scales and zero points of a quantized operand, and what a kernel makes of them.
#pragma once

#include "arch/memory.cuh"
#include "common/conversion.cuh"
#include "common/schedule.cuh"

namespace jax_mma {

// Each matrix has `size` scales, one for every `group_rows` rows and every group along K. Zero
// points lie in the same order.
struct ScaleArray {
  const void* data;
  const uint8_t* zero_points;
  uint32_t size, row_stride, group_stride;
  Divisor group_rows;
  uint32_t rows, k;  // of the operand
};

// One row's scales and zero points. They are few beside the values, so threads read them one by one
// from global memory, in whichever order they are stored.
//
// Scales has these members:
//   Element         is the type of the scales.
//   kGroupSize      is 0 if the operand has no group scales.
//   kZeroPointBits  is 0 if it has no zero points.
//   kFoldsPowers    says whether the codes take over a power of their scales; see power_below.
template <class Scales>
class RowScales {
  using Element = typename Scales::Element;
  static constexpr uint32_t kGroupSize = Scales::kGroupSize;
  static constexpr uint32_t kZeroPointBits = Scales::kZeroPointBits;

 public:
  using Adjustment = CodeAdjustment<kZeroPointBits != 0, Scales::kFoldsPowers>;

  // What memory holds for a group. Nothing touches it before `decode`, which can then come late
  // enough to hide the latency of the loads.
  struct Loaded {
    Element scale;
    uint8_t zero_points;
  };

  struct Group {
    Adjustment adjustment;  // of the codes, as they are converted
    float factor;           // of their products as they are promoted, or for `scaled`
  };

  RowScales() = default;

  // `outer_power` is what the epilogue has taken out of the row's scales that are constant along K.
  // Results in rows past the edge are never stored, so the last row's scales serve them.
  JAX_MMA_DEVICE RowScales(const ScaleArray& array, uint32_t matrix, uint32_t row,
                           float outer_power = 1)
      : outer_power_(outer_power) {
    if constexpr (kGroupSize != 0) {
      first_ = uint64_t{matrix} * array.size +
               uint64_t{array.group_rows.quotient(min(row, array.rows - 1))} * array.row_stride;
    }
  }

  JAX_MMA_DEVICE Loaded load(const ScaleArray& array, uint32_t k) const {
    Loaded loaded = {};
    if constexpr (kGroupSize != 0) {
      loaded.scale = arch::load_global(static_cast<const Element*>(array.data) + index(array, k));
    }
    if constexpr (kZeroPointBits != 0) {
      loaded.zero_points =
          arch::load_global(array.zero_points + index(array, k) / (8 / kZeroPointBits));
    }
    return loaded;
  }

  // Past the end of K the operands are zero fill, and an infinite scale would make NaN of their
  // product. This replaces what was loaded for an interval that begins there.
  static JAX_MMA_DEVICE Loaded unless_past_end(Loaded loaded, const ScaleArray& array, uint32_t k) {
    return {k < array.k ? loaded.scale : Element{}, loaded.zero_points};
  }

  JAX_MMA_DEVICE Group decode(Loaded loaded, const ScaleArray& array, uint32_t k) const {
    float power = outer_power_, factor = 1;
    if constexpr (kGroupSize != 0) factor = as_float(loaded.scale) * outer_power_;
    if constexpr (kGroupSize != 0 && Scales::kFoldsPowers) {
      power = power_below(factor, kMinPower);
      factor *= inverse_of_power(power);
    }
    uint32_t zero_point = loaded.zero_points;
    if constexpr (kZeroPointBits == 4) zero_point >>= index(array, k) % 2 * 4;
    return {Adjustment::of(zero_point, power), factor};
  }

  // Two converted codes times their group's factor, rounded once.
  static JAX_MMA_DEVICE uint32_t scaled(Pair<bf16> codes, float factor) {
    constexpr bool kFactorIsBf16 = is_same_v<Element, bf16> || sizeof(Element) == 1;
    if constexpr (kFactorIsBf16 && target::kComputesInBf16) {
      return arch::multiply_add_pairs<bf16>(codes.halves, upper_halves({factor, factor}),
                                            HalfFormat<bf16>::kSigns);
    } else {
      const Pair<float> values = as_floats(codes);
      return repack<bf16>(Pair<float>{values.first * factor, values.second * factor});
    }
  }

 private:
  // The place of a group's scale among all the scales.
  JAX_MMA_DEVICE uint64_t index(const ScaleArray& array, uint32_t k) const {
    return first_ + uint64_t{min(k, array.k - 1) / kGroupSize} * array.group_stride;
  }

  static JAX_MMA_DEVICE float as_float(Element scale) {
    if constexpr (is_same_v<Element, e4m3>) {
      return as_floats(Pair<f16>{widen_pair<f16>(Pair<e4m3>{scale.bits})}).first;
    } else {
      return widen<float>(scale);
    }
  }

  uint64_t first_;
  float outer_power_;
};

}  // namespace jax_mma
