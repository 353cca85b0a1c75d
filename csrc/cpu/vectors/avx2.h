// The vector layer for AVX2 with FMA and F16C. portable.h says what each function does.
#pragma once

#include <immintrin.h>

#include "lanes.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

inline constexpr int kTileTokens = 8;  // half of the 16 registers

inline Words load_widened(const uint16_t* source) {
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(source)));
}

inline EvenAndOdd<Words> unzip(Words low, Words high) {
  // The shuffles work within 128-bit halves, which leaves the middle quarters swapped.
  const auto in_order = [](__m256 words) {
    return Words(_mm256_permute4x64_epi64(__m256i(words), _MM_SHUFFLE(3, 1, 2, 0)));
  };
  return {in_order(_mm256_shuffle_ps(__m256(low), __m256(high), _MM_SHUFFLE(2, 0, 2, 0))),
          in_order(_mm256_shuffle_ps(__m256(low), __m256(high), _MM_SHUFFLE(3, 1, 3, 1)))};
}

inline EvenAndOdd<Floats> widen_f16(Words pairs) {
  const Words even = pairs & 0xffff, odd = pairs >> 16;
  const __m256i packed = _mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(even), __m256i(odd)),
                                                  _MM_SHUFFLE(3, 1, 2, 0));
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(packed)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(packed, 1))};
}

inline Floats pick(const float* quad, Words positions) {
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(quad)),
                              __m256i(positions));
}

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
