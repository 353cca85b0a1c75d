// Every type that an operand or result can have in memory, and conversions of single values.
#pragma once

#include "arch/packed.cuh"
#include "tile/arithmetic.cuh"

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

// A power of two: the scale of the MX formats.
struct e8m0 {
  uint8_t bits;
};

template <class T>
constexpr uint32_t kBitsOf = 8 * sizeof(T);
template <>
constexpr uint32_t kBitsOf<int4_t> = 4;
template <uint32_t kExponent, uint32_t kMantissa, Specials kSpecials>
constexpr uint32_t kBitsOf<SmallFloat<kExponent, kMantissa, kSpecials>> = 1 + kExponent + kMantissa;

JAX_MMA_DEVICE bool is_finite(float value) {
  return fabsf(value) < arch::bit_cast<float>(0x7F800000);
}

// A stored value as float or int32_t, the types in which a kernel calculates.
template <class To, class From>
JAX_MMA_DEVICE To widen(From value) {
  if constexpr (kSame<From, int32_t>) {
    return static_cast<To>(value);
  } else if constexpr (kSame<From, e8m0>) {
    constexpr uint32_t kFirstMantissaBit = 1 << 22;  // makes code 0 2^-127, and code 255 NaN
    const bool at_either_end = value.bits == 0 || value.bits == 255;
    return arch::bit_cast<float>(uint32_t{value.bits} << 23 |
                                 (at_either_end ? kFirstMantissaBit : 0));
  } else {
    static_assert(kSame<To, float>);
    return arch::to_float(value);
  }
}

// A float or int32_t as a result type. It rounds to nearest even; integers and fp8 saturate.
template <class To, class From>
JAX_MMA_DEVICE To narrow(From value) {
  if constexpr (kSame<To, float>) {
    return static_cast<float>(value);
  } else if constexpr (kSame<To, bf16> || kSame<To, f16>) {
    return To{static_cast<uint16_t>(arch::pack<To>(static_cast<float>(value), 0))};
  } else if constexpr (kSame<To, e4m3>) {
    return To{arch::float_to_e4m3(static_cast<float>(value))};
  } else if constexpr (kSame<To, e5m2>) {
    return To{arch::float_to_e5m2(static_cast<float>(value))};
  } else if constexpr (kSame<From, float>) {
    return narrow<To>(arch::float_to_int32(value));
  } else {
    constexpr int32_t kMost = static_cast<int32_t>((1u << (kBitsOf<To> - 1)) - 1);
    return static_cast<To>(value > kMost ? kMost : value < -kMost - 1 ? -kMost - 1 : value);
  }
}

}  // namespace jax_mma
