// The functions of an epilogue, for vectors. Each has a relative error of about 1e-6 or less.
#pragma once

#include "vectors.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

inline constexpr uint32_t kSignBit = 0x80000000;

inline Floats select(Integers mask, Floats if_set, Floats otherwise) {
  return Floats((mask & Integers(if_set)) | (~mask & Integers(otherwise)));
}

inline Floats abs(Floats x) { return Floats(Words(x) & ~kSignBit); }

inline Floats with_sign_of(Floats sign, Floats x) {
  return Floats(Words(abs(x)) | (Words(sign) & kSignBit));
}

inline Integers is_finite(Floats x) { return Integers(abs(x)) < 0x7f800000; }

// NaN in either argument gives NaN, as in JAX.
inline Floats max(Floats a, Floats b) { return select((a > b) | (a != a), a, b); }
inline Floats min(Floats a, Floats b) { return select((a < b) | (a != a), a, b); }

inline Floats integer_pow(Floats x, int32_t exponent) {
  Floats power = Floats{} + 1;
  for (uint32_t left = exponent < 0 ? -uint32_t(exponent) : exponent; left; left /= 2, x *= x) {
    if (left % 2) power *= x;
  }
  return exponent < 0 ? 1 / power : power;
}

// The coefficients begin with the constant one.
inline Floats polynomial(Floats x, float first, auto... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return Floats{} + first;
  } else {
    return multiply_add(polynomial(x, rest...), x, Floats{} + first);
  }
}

inline Floats power_of_two(Integers exponent) { return Floats(Words(exponent + 127) << 23); }

// e to the x, as (1 + fraction) * 2^exponent.
struct Exponential {
  explicit Exponential(Floats x) {
    // Adding this rounds to an integer, which then stands in the lowest bits.
    constexpr float kRounder = 0x1.8p23f, kLog2E = 1.44269504f;
    // The first part of ln 2 is so short that its products are exact.
    constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = 3.19461849e-5f;
    const Floats rounded = x * kLog2E + kRounder, whole = rounded - kRounder;
    const Floats rest = x - whole * kLn2High - whole * kLn2Low;
    exponent = Integers(Words(rounded) - Words(Floats{} + kRounder));
    fraction =
        rest * polynomial(rest, 1, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
  }

  Floats fraction;
  Integers exponent;
};

inline Floats exp(Floats x) {
  // Beyond these bounds the result is 0 or Inf anyway.
  const auto [fraction, exponent] = Exponential(min(max(x, Floats{} - 105), Floats{} + 90));
  // The whole power may be out of range where the result is not.
  const Integers half = exponent >> 1;
  return (1 + fraction) * power_of_two(half) * power_of_two(exponent - half);
}

inline Floats logistic(Floats x) { return 1 / (1 + exp(-x)); }

inline Floats tanh(Floats x) {
  const auto [fraction, exponent] = Exponential(-2 * min(abs(x), Floats{} + 20));
  const Floats power = power_of_two(exponent);
  // This is the exponential less 1, in a form that does not cancel near zero.
  const Floats change = fraction * power + (power - 1);
  return with_sign_of(x, change / (change + 2));
}

// The Chebyshev fit of Numerical Recipes, section 6.2.
inline Floats erfc(Floats x) {
  const Floats t = 2 / (2 + abs(x));
  const Floats fit =
      polynomial(t, -1.26551223f, 1.00002368f, 0.37409196f, 0.09678418f, -0.18628806f, 0.27886807f,
                 -1.13520398f, 1.48851587f, -0.82215223f, 0.17087277f);
  const Floats tail = t * exp(fit - x * x);
  return select(x < 0, 2 - tail, tail);
}

// Near zero it is Taylor's series, because 1 - erfc would cancel.
inline Floats erf(Floats x) {
  constexpr float kTwoOverRootPi = 1.12837917f;
  const Floats series = polynomial(x * x, 1, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f);
  return select(abs(x) < 0.5f, kTwoOverRootPi * x * series, with_sign_of(x, 1 - erfc(abs(x))));
}

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
