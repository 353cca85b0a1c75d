// Conversion of operands into the types that MMA instructions multiply. It is exact, except that
// f32 is rounded to the precision that was asked for.
#pragma once

#include "common/adjustment.cuh"
#include "common/pairs.cuh"

namespace jax_mma {

template <class T>
struct HalfFormat {
  static_assert(kIsHalf<T>);
  static constexpr uint32_t kMantissaBits = is_same_v<T, bf16> ? 7 : 10;
  static constexpr uint32_t kBias = is_same_v<T, bf16> ? 127 : 15;
  static constexpr uint32_t kSigns = in_both_halves(0x8000);

  static JAX_MMA_DEVICE constexpr uint32_t power_of_two(uint32_t exponent) {
    return in_both_halves((kBias + exponent) << kMantissaBits);
  }

  // The same, times the adjustment's power.
  template <class Adjustment>
  static JAX_MMA_DEVICE uint32_t power_of_two(uint32_t exponent, Adjustment adjustment) {
    if constexpr (Adjustment::kMultiplies) {
      return adjustment.powers() + in_both_halves(exponent << kMantissaBits);
    } else {
      return power_of_two(exponent);
    }
  }

  static JAX_MMA_DEVICE uint32_t subtract(uint32_t a, uint32_t b) {
    return arch::multiply_add_pairs<T>(b, power_of_two(0) | kSigns, a);
  }
};

// An integer written into the mantissa of 2^mantissa_bits adds itself to that power. Flipping its
// sign bit adds a further offset, which makes it non-negative. This is what becomes of zero.
template <class From>
JAX_MMA_DEVICE constexpr uint32_t offset_zero(uint32_t powers) {
  return powers + (kIsUnsigned<From> ? 0 : in_both_halves(1 << (kBitsOf<From> - 1)));
}

template <class From>
JAX_MMA_DEVICE uint32_t with_offset(uint32_t integers, uint32_t zero) {
  return arch::mask_and_flip(integers, in_both_halves(~(~0u << kBitsOf<From>)), zero);
}

// Subtracting the offset again costs less than a conversion instruction. An adjustment only changes
// the constants, except that 8-bit zero points need one more subtraction in bf16.
template <class To, class From, class Adjustment>
JAX_MMA_DEVICE uint32_t widen_integers(Pair<From> pair, Adjustment adjustment) {
  using Format = HalfFormat<To>;
  const uint32_t power = Format::power_of_two(Format::kMantissaBits, adjustment);
  constexpr uint32_t kTopBit = in_both_halves(1 << (kBitsOf<From> - 1));
  constexpr uint32_t kLowBits = kTopBit - in_both_halves(1);
  if constexpr (kBitsOf<From> <= Format::kMantissaBits) {
    const uint32_t zero = offset_zero<From>(power);
    return Format::subtract(
        with_offset<From>(pair.halves, zero),
        Adjustment::kSubtracts ? with_offset<From>(adjustment.halves, zero) : zero);
  } else {
    // bf16 has no room for the eighth bit, but there it doubles the power from 128 to 256. An
    // unsigned integer is first made signed, by taking 128 away.
    const auto as_signed = [&](uint32_t halves) {
      if constexpr (kIsUnsigned<From>) halves ^= kTopBit;
      return Format::subtract(arch::mask_and_flip(halves, kLowBits, power),
                              arch::mask_and_flip(halves, kTopBit, power));
    };
    if constexpr (Adjustment::kSubtracts) {
      return Format::subtract(as_signed(pair.halves), as_signed(adjustment.halves));
    } else if constexpr (kIsUnsigned<From>) {
      return Format::subtract(as_signed(pair.halves), power | Format::kSigns);
    } else {
      return as_signed(pair.halves);
    }
  }
}

// For a target that has no arithmetic in bf16.
template <class From, class Adjustment>
JAX_MMA_DEVICE uint32_t widen_integers_through_floats(Pair<From> pair, Adjustment adjustment) {
  if constexpr (Adjustment::kIsNeeded) {
    // One multiply-add, which reads f16 as it is, takes the offset away and applies the power.
    using Format = HalfFormat<f16>;
    constexpr uint32_t kZero = offset_zero<From>(Format::power_of_two(Format::kMantissaBits));
    const auto offset = [](uint32_t halves) {
      return as_floats(Pair<f16>{with_offset<From>(halves, kZero)});
    };
    const Pair<float> codes = offset(pair.halves);
    const float power = adjustment.power();
    const float addend = -offset(Adjustment::kSubtracts ? adjustment.halves : 0).first * power;
    return repack_exactly<bf16>(
        Pair<float>{fmaf(codes.first, power, addend), fmaf(codes.second, power, addend)});
  } else {
    const auto widened = [](uint32_t bits) {
      constexpr uint32_t kAbove = 32 - kBitsOf<From>;
      const int32_t value =
          kIsUnsigned<From> ? bits & ~0u >> kAbove : static_cast<int32_t>(bits << kAbove) >> kAbove;
      return static_cast<float>(value);
    };
    return repack_exactly<bf16>(Pair<float>{widened(pair.halves), widened(pair.halves >> 16)});
  }
}

// The last step for codes that have become f16 or f32 values.
template <class To, class From, class Adjustment>
JAX_MMA_DEVICE uint32_t repack_adjusted(Pair<From> pair, Adjustment adjustment) {
  if constexpr (!Adjustment::kMultiplies) {
    return repack_exactly<To>(pair);
  } else if constexpr (target::kComputesInBf16) {
    using Format = HalfFormat<To>;
    return arch::multiply_add_pairs<To>(repack_exactly<To>(pair),
                                        Format::power_of_two(0, adjustment), Format::kSigns);
  } else {
    const Pair<float> floats = as_floats(pair);
    const float power = adjustment.power();
    return repack_exactly<To>(Pair<float>{floats.first * power, floats.second * power});
  }
}

// Exponent and mantissa move into the wider fields as they are, and a product with a power of two
// corrects the bias. That treats subnormals rightly too.
template <class To, class From, class Adjustment>
JAX_MMA_DEVICE uint32_t widen_by_rebiasing(Pair<From> pair, Adjustment adjustment) {
  using Format = HalfFormat<To>;
  constexpr uint32_t kMagnitudeBits = kBitsOf<From> - 1;
  const uint32_t magnitudes = pair.halves & in_both_halves((1 << kMagnitudeBits) - 1);
  uint32_t fields = magnitudes << (Format::kMantissaBits - From::kMantissaBits) |
                    (pair.halves << (15 - kMagnitudeBits) & Format::kSigns);
  if constexpr (From::kSpecials != Specials::kNone) {
    constexpr bool kFnuz = From::kSpecials == Specials::kNanIsNegativeZero;
    const uint32_t unless_nan = arch::mask_and_flip(
        pair.halves, in_both_halves(kFnuz ? 0xFF : 0x7F), in_both_halves(kFnuz ? 0x80 : 0x7F));
    // `unless_nan` is zero only for a NaN. Adding anything else to 0x7FFF carries its ones away.
    const uint32_t nans = (unless_nan + in_both_halves(0x7FFF)) & in_both_halves(0x7F00);
    fields |= is_same_v<To, f16> ? nans : nans | nans >> 2;  // bf16's exponent is longer
  }
  return arch::multiply_add_pairs<To>(
      fields, Format::power_of_two(Format::kBias - From::kBias, adjustment), Format::kSigns);
}

template <class T>
constexpr bool kWidensInHardware =
    (target::kWidensOcp && (is_same_v<T, e4m3> || is_same_v<T, e5m2>)) ||
    (target::kWidensFnuz && (is_same_v<T, e4m3_fnuz> || is_same_v<T, e5m2_fnuz>));

// For a target with kWidensFp4, whose instruction takes two nibbles in one byte.
template <class To>
JAX_MMA_DEVICE uint32_t widen_fp4(Pair<e2m1> pair, float power) {
  return arch::fp4_pair_times_power<To>((pair.halves & 0xF) | (pair.halves >> 12 & ~0xFu), power);
}

// Two values of 8 bits or fewer as bf16 or f16.
template <class To, class From, class Adjustment = NoAdjustment>
JAX_MMA_DEVICE uint32_t widen_pair(Pair<From> pair, Adjustment adjustment = {}) {
  static_assert(kIsInteger<From> || !Adjustment::kSubtracts);
  static_assert(is_same_v<To, bf16> || !Adjustment::kMultiplies, "f16 lacks the range");
  if constexpr (kIsInteger<From> && is_same_v<To, bf16> && !target::kComputesInBf16) {
    return widen_integers_through_floats(pair, adjustment);
  } else if constexpr (kIsInteger<From>) {
    return widen_integers<To>(pair, adjustment);
  } else if constexpr (is_same_v<From, e2m1> && target::kWidensFp4) {
    return widen_fp4<To>(pair, adjustment.power());
  } else if constexpr (kWidensInHardware<From> && !(is_same_v<From, e5m2> && is_same_v<To, f16>)) {
    const Pair<float> floats{arch::fp8_to_float<From::kExponentBits, 0>(pair.halves),
                             arch::fp8_to_float<From::kExponentBits, 2>(pair.halves)};
    return repack_adjusted<To>(floats, adjustment);
  } else if constexpr (is_same_v<From, e4m3> && target::kConvertsFp8) {
    const auto bytes = static_cast<uint16_t>(arch::permute_bytes(pair.halves, 0, 0x20));
    return repack_adjusted<To>(Pair<f16>{arch::e4m3_pair_to_f16(bytes)}, adjustment);
  } else if constexpr (is_same_v<From, e5m2>) {
    // An e5m2 value is the upper byte of the same value in f16.
    return repack_adjusted<To>(Pair<f16>{arch::permute_bytes(pair.halves, 0, 0x2404)}, adjustment);
  } else if constexpr (is_same_v<From, e5m2_fnuz> && is_same_v<To, f16>) {
    // This type's largest exponent is finite, and in f16's field it would mean infinity. So the
    // value goes through f32.
    const auto widened = [](uint32_t code) {
      const float magnitude = arch::bit_cast<float>((code & 0x7F) << 21) * 0x1p111f;
      return (code & 0xFF) == 0x80 ? arch::to_float(f16{0x7FFF})
             : code & 0x80         ? -magnitude
                                   : magnitude;
    };
    return arch::pack<To>(widened(pair.halves), widened(pair.halves >> 16));
  } else {
    return widen_by_rebiasing<To>(pair, adjustment);
  }
}

// Makes an int8 of the low nibble of each byte. Flipping a sign bit turns the nibble and its zero
// point into unsigned numbers with the same difference, and an offset of 128 keeps each byte from
// borrowing from the next.
template <class From, class Adjustment>
JAX_MMA_DEVICE uint32_t extend_nibbles(uint32_t bytes, Adjustment adjustment) {
  static_assert(kBitsOf<From> == 4 && kIsInteger<From> && !Adjustment::kMultiplies);
  constexpr uint32_t kFlip = kIsUnsigned<From> ? 0 : 0x08080808, kOffset = 0x80808080;
  const uint32_t zero_points = Adjustment::kSubtracts ? (adjustment.halves & 0xF) * 0x01010101 : 0;
  return (arch::mask_and_flip(bytes, 0x0F0F0F0F, kFlip) + (kOffset - (zero_points ^ kFlip))) ^
         kOffset;
}

// Packs four successive values for an 8-bit instruction.
template <class To, class From, class Adjustment = NoAdjustment>
JAX_MMA_DEVICE uint32_t widen_quad(Pair<From> first, Pair<From> second,
                                   Adjustment adjustment = {}) {
  const uint32_t bytes = arch::permute_bytes(first.halves, second.halves, 0x6420);
  if constexpr (is_same_v<To, From>) {
    static_assert(!Adjustment::kIsNeeded);
    return bytes;
  } else {
    static_assert(is_same_v<To, int8_t>);
    return extend_nibbles<From>(bytes, adjustment);
  }
}

// Returns bf16 part `number` of two floats, out of `parts`, and leaves the exact remainders in
// `rest`.
JAX_MMA_DEVICE uint32_t take_part(Pair<float>& rest, uint32_t number, uint32_t parts) {
  constexpr float kMaxBf16 = 0x1.FEp127f;
  // A second part of 2^120 would bring kMaxBf16 up to 2^128, unless a third part took some back.
  constexpr float kMaxSecondOfTwo = 0x1.FEp119f;
  const bool is_first = number == 0;
  const auto prepared = [&](float value) {
    // Rounding must not turn a finite value into an infinite part, or into an infinite sum of
    // parts.
    float finite = value;
    if (is_first || parts == 2) {
      finite = arch::limit_magnitude(value, is_first ? kMaxBf16 : kMaxSecondOfTwo);
    }
    if constexpr (!target::kRoundsToBf16) {
      // Adding half an ulp makes the truncation below round to nearest.
      finite = arch::bit_cast<float>(arch::bit_cast<uint32_t>(finite) + 0x8000);
    }
    // This brings back an infinity or a NaN, and changes nothing else.
    return is_first ? fmaf(value, 0x1p-100f, finite) : finite;
  };
  const Pair<float> values{prepared(rest.first), prepared(rest.second)};
  const Pair<bf16> part{target::kRoundsToBf16 ? repack<bf16>(values) : upper_halves(values)};
  const Pair<float> taken = as_floats(part);
  rest = {rest.first - taken.first, rest.second - taken.second};
  return part.halves;
}

// Returns a pair as the sum of kParts pairs of the type that an instruction takes.
template <class To, uint32_t kParts, class From, class Adjustment>
JAX_MMA_DEVICE Array<Pair<To>, kParts> convert_pair(Pair<From> pair, Adjustment adjustment) {
  static_assert(!Adjustment::kIsNeeded || (kBitsOf<From> <= 8 && !is_same_v<To, From>));
  if constexpr (is_same_v<To, From>) {
    return {pair};
  } else if constexpr (is_same_v<To, int8_t>) {
    return {Pair<To>{extend_nibbles<From>(pair.halves, adjustment)}};
  } else if constexpr (kBitsOf<From> <= 8 && is_same_v<To, float>) {
    return {as_floats(Pair<bf16>{widen_pair<bf16>(pair, adjustment)})};
  } else if constexpr (kBitsOf<From> <= 8) {
    return {Pair<To>{widen_pair<To>(pair, adjustment)}};
  } else if constexpr (is_same_v<To, float>) {
    return {as_floats(pair)};
  } else if constexpr (kParts == 1) {
    return {Pair<To>{repack<To>(pair)}};
  } else {
    static_assert(is_same_v<To, bf16>);
    Pair<float> rest = as_floats(pair);
    Array<Pair<To>, kParts> parts;
#pragma unroll
    for (uint32_t part = 0; part < kParts; ++part) parts[part] = {take_part(rest, part, kParts)};
    return parts;
  }
}

}  // namespace jax_mma
