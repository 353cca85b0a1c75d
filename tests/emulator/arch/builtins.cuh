// What NVRTC declares without a header. <cmath> would double the time to build a kernel.
#pragma once

extern "C" {
void* memcpy(void*, const void*, __SIZE_TYPE__) noexcept;

using UnaryMath = float(float) noexcept;
UnaryMath expf, exp2f, expm1f, logf, log2f, log1pf, sqrtf, cbrtf, erff, erfcf;
UnaryMath sinf, cosf, tanf, asinf, acosf, atanf, sinhf, coshf, tanhf, asinhf, acoshf, atanhf;
UnaryMath fabsf, floorf, ceilf, truncf, rintf, roundf;

using BinaryMath = float(float, float) noexcept;
BinaryMath copysignf, fmaxf, fminf, fmodf, powf, atan2f;

float fmaf(float, float, float) noexcept;
}

inline float rsqrtf(float value) { return 1 / sqrtf(value); }
