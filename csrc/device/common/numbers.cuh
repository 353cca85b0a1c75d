// Every type that an operand or result can have in memory, and conversions of single values.
#pragma once

#include "arch/packed.cuh"
#include "common/arithmetic.cuh"

namespace jax_mma {

// What a small float does with the codes that IEEE 754 reserves.
enum class Specials { kNone, kIeee, kNanIsAllOnes, kNanIsNegativeZero };

template <uint32_t kExponent, uint32_t kMantissa, Specials kSpecialCodes>
struct SmallFloat {
  static constexpr uint32_t kExponentBits = kExponent, kMantissaBits = kMantissa;
  static constexpr Specials kSpecials = kSpecialCodes;
  // The FNUZ types have one more in the bias: the same bits mean half the value.
  static constexpr uint32_t kBias =
      (1 << (kExponent - 1)) - (kSpecials == Specials::kNanIsNegativeZero ? 0 : 1);
  uint8_t bits;
};

using e4m3 = SmallFloat<4, 3, Specials::kNanIsAllOnes>;
using e5m2 = SmallFloat<5, 2, Specials::kIeee>;
using e4m3_fnuz = SmallFloat<4, 3, Specials::kNanIsNegativeZero>;
using e5m2_fnuz = SmallFloat<5, 2, Specials::kNanIsNegativeZero>;
using e2m3 = SmallFloat<2, 3, Specials::kNone>;
using e3m2 = SmallFloat<3, 2, Specials::kNone>;
using e2m1 = SmallFloat<2, 1, Specials::kNone>;

struct int4_t {};
struct uint4_t {};

// A power of two, which is the scale of the MX formats.
struct e8m0 {
  uint8_t bits;
};

template <class T>
constexpr uint32_t kBitsOf = 8 * sizeof(T);
template <>
constexpr uint32_t kBitsOf<int4_t> = 4;
template <>
constexpr uint32_t kBitsOf<uint4_t> = 4;
template <uint32_t kExponent, uint32_t kMantissa, Specials kSpecials>
constexpr uint32_t kBitsOf<SmallFloat<kExponent, kMantissa, kSpecials>> = 1 + kExponent + kMantissa;

JAX_MMA_DEVICE bool is_finite(float value) {
  return fabsf(value) < arch::bit_cast<float>(0x7F800000);
}
JAX_MMA_DEVICE bool is_finite(double value) { return value - value == 0; }

template <class T>
constexpr bool kIsHalf = is_same_v<T, bf16> || is_same_v<T, f16>;

template <class T>
constexpr bool kIsUnsigned = is_same_v<T, uint8_t> || is_same_v<T, uint4_t>;

template <class T>
constexpr bool kIsInteger = is_same_v<T, int32_t> || is_same_v<T, int16_t> ||
                            is_same_v<T, int8_t> || is_same_v<T, int4_t> || kIsUnsigned<T>;

// A stored value as float, double or int32_t, the types in which a kernel calculates.
template <class To, class From>
JAX_MMA_DEVICE To widen(From value) {
  if constexpr (kIsHalf<From>) {
    return arch::to_float(value);
  } else if constexpr (is_same_v<From, e8m0>) {
    // Setting this bit makes code 0 mean 2^-127, and code 255 NaN.
    constexpr uint32_t kFirstMantissaBit = 1 << 22;
    const bool at_either_end = value.bits == 0 || value.bits == 255;
    return arch::bit_cast<float>(uint32_t{value.bits} << 23 |
                                 (at_either_end ? kFirstMantissaBit : 0));
  } else {
    return static_cast<To>(value);
  }
}

// The upper half of the result is a number's nearest bf16.
JAX_MMA_DEVICE uint32_t with_bf16_carry(float value) {
  const uint32_t bits = arch::bit_cast<uint32_t>(value);
  // Adding just under half an ulp, and the last kept bit, carries exactly when rounding goes up.
  return bits + 0x7FFF + (bits >> 16 & 1);
}

JAX_MMA_DEVICE bf16 round_to_bf16_in_software(float value) {
  const uint32_t rounded = with_bf16_carry(value) >> 16;
  return {static_cast<uint16_t>(value != value ? 0x7FFF : rounded)};
}

template <class To>
JAX_MMA_DEVICE To round_to_fp8_in_software(float value) {
  constexpr bool kFnuz = To::kSpecials == Specials::kNanIsNegativeZero;
  constexpr uint32_t kMaxCode = kFnuz ? 0x7F : To::kSpecials == Specials::kIeee ? 0x7B : 0x7E;
  constexpr uint32_t kMinExponent = 127 + 1 - To::kBias;  // with float's bias
  if (value != value) return To{kFnuz ? 0x80 : 0x7F};

  const float magnitude = arch::minimum(fabsf(value), 65536);
  const uint32_t exponent = max(arch::bit_cast<uint32_t>(magnitude) >> 23, kMinExponent);
  const float units_per_one = arch::bit_cast<float>((2 * 127 + To::kMantissaBits - exponent) << 23);
  // The significand includes the implicit bit, which adds the 1 that the exponent field lacks.
  const uint32_t significand = arch::float_to_int32(magnitude * units_per_one);
  const uint32_t code =
      min(((exponent - kMinExponent) << To::kMantissaBits) + significand, kMaxCode);
  const uint32_t sign = kFnuz && code == 0 ? 0 : arch::bit_cast<uint32_t>(value) >> 31;
  return To{static_cast<uint8_t>(sign << 7 | code)};
}

// A calculated value as a result type. It rounds to nearest even; integers and fp8 saturate.
template <class To, class From>
JAX_MMA_DEVICE To narrow(From value) {
  if constexpr (is_same_v<To, float> || is_same_v<To, double>) {
    return static_cast<To>(value);
  } else if constexpr (kIsInteger<To> && kIsInteger<From>) {
    constexpr int32_t kMax = static_cast<int32_t>((1u << (kBitsOf<To> - 1)) - 1);
    return static_cast<To>(value > kMax ? kMax : value < -kMax - 1 ? -kMax - 1 : value);
  } else if constexpr (!is_same_v<From, float>) {
    return narrow<To>(static_cast<float>(value));
  } else if constexpr (kIsInteger<To>) {
    return narrow<To>(arch::float_to_int32(value));
  } else if constexpr (is_same_v<To, bf16> && !target::kRoundsToBf16) {
    return round_to_bf16_in_software(value);
  } else if constexpr (kIsHalf<To>) {
    return To{static_cast<uint16_t>(arch::pack<To>(value, 0))};
  } else if constexpr (is_same_v<To, e4m3> && target::kConvertsFp8) {
    return To{arch::float_to_e4m3(value)};
  } else if constexpr (is_same_v<To, e5m2> && target::kConvertsFp8) {
    return To{arch::float_to_e5m2(value)};
  } else {
    return round_to_fp8_in_software<To>(value);
  }
}

// Adds the result of an interval's MMAs to an accumulator, by ordinary arithmetic.
//
// The products of bf16 parts above order 0 are added `only_if_finite`. An infinity times a lower
// part, which may have either sign or be zero, means nothing: order 0 alone decides whether the
// result is infinite or NaN.
template <class Accumulator, class Partial>
JAX_MMA_DEVICE void promote(Accumulator& accumulator, Partial partial, float scale,
                            bool only_if_finite) {
  if constexpr (kIsInteger<Accumulator>) {
    accumulator = static_cast<Accumulator>(static_cast<uint32_t>(accumulator) +
                                           // The addition is unsigned so that it may wrap, as JAX's
                                           // does.
                                           widen<int32_t>(partial));
  } else {
    const float value = widen<float>(partial);
    if (!only_if_finite || is_finite(value)) accumulator = fmaf(value, scale, accumulator);
  }
}

}  // namespace jax_mma
