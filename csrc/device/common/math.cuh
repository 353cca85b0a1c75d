// The epilogue's functions that not every target has a library for, each within about 1e-6.
#pragma once

#include "common/numbers.cuh"

namespace jax_mma::math {

#if JAX_MMA_HAS_MATH_LIBRARY

JAX_MMA_DEVICE float expm1(float x) { return expm1f(x); }
JAX_MMA_DEVICE float log1p(float x) { return log1pf(x); }
JAX_MMA_DEVICE float tanh(float x) { return tanhf(x); }
JAX_MMA_DEVICE float erf(float x) { return erff(x); }
JAX_MMA_DEVICE float erfc(float x) { return erfcf(x); }

#else

// Here and in log1p, the rounding error of the intermediate value cancels in the quotient (Kahan).
JAX_MMA_DEVICE float expm1(float x) {
  const float power = expf(x);
  if (power == 1) return x;
  return fabsf(x) < 1 ? (power - 1) * (x / logf(power)) : power - 1;
}

JAX_MMA_DEVICE float log1p(float x) {
  const float sum = 1 + x;
  if (sum == 1) return x;
  return fabsf(x) < 1 ? logf(sum) * (x / (sum - 1)) : logf(sum);
}

JAX_MMA_DEVICE float tanh(float x) {
  const float decay = expm1(-2 * fabsf(x));
  return copysignf(decay / (decay + 2), x);
}

template <uint32_t kCount>
JAX_MMA_DEVICE float polynomial(float x, const float (&from_constant_up)[kCount]) {
  float sum = from_constant_up[kCount - 1];
#pragma unroll
  for (uint32_t i = kCount - 1; i > 0; --i) sum = fmaf(sum, x, from_constant_up[i - 1]);
  return sum;
}

// The Chebyshev fit of Numerical Recipes, section 6.2, whose relative error is below 1.2e-7.
JAX_MMA_DEVICE float erfc(float x) {
  const float t = 2 / (2 + fabsf(x));
  const float fit =
      polynomial(t, {-1.26551223f, 1.00002368f, 0.37409196f, 0.09678418f, -0.18628806f, 0.27886807f,
                     -1.13520398f, 1.48851587f, -0.82215223f, 0.17087277f});
  const float tail = t * expf(fmaf(-x, x, fit));
  return x < 0 ? 2 - tail : tail;
}

// Near zero the difference would cancel, and Taylor's series converges fast.
JAX_MMA_DEVICE float erf(float x) {
  constexpr float kSlopeAtZero = 1.1283791670955126f;
  const float series =
      polynomial(x * x, {1.0f, -1.0f / 3, 1.0f / 10, -1.0f / 42, 1.0f / 216, -1.0f / 1320});
  return fabsf(x) < 0.5f ? kSlopeAtZero * x * series : copysignf(1 - erfc(fabsf(x)), x);
}

#endif

}  // namespace jax_mma::math
