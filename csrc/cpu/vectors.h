// Chooses the vector layer by the compiler's flags. Nothing outside vectors/ uses an intrinsic.
#pragma once

#if defined(__AVX512BW__)
#define JAX_MMA_LANES 16
#include "vectors/avx512.h"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define JAX_MMA_LANES 8
#include "vectors/avx2.h"
#else
#define JAX_MMA_LANES 4
#include "vectors/portable.h"
#endif

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

#ifdef JAX_MMA_HAS_VNNI
inline constexpr bool kHasVnni = true;
#else
inline constexpr bool kHasVnni = false;
#endif

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
