// The vector layer for AVX-512. portable.h says what each of the common functions does.
#pragma once

// GCC 12 takes the header's deliberately undefined vectors for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "lanes.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

inline constexpr int kTileTokens = 16;  // half of the 32 registers

inline Words load_widened(const uint16_t* source) {
  return Words(_mm512_cvtepu16_epi32(load<__m256i>(source)));
}

inline constexpr Words kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

inline EvenAndOdd<Words> unzip(Words low, Words high) {
  const auto take = [&](Words lanes) {
    return Words(_mm512_permutex2var_epi32(__m512i(low), __m512i(lanes), __m512i(high)));
  };
  return {take(2 * kLaneNumbers), take(2 * kLaneNumbers + 1)};
}

inline EvenAndOdd<Floats> widen_f16(Words pairs) {
  const auto low_halves = [](Words words) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(words)));
  };
  return {low_halves(pairs), low_halves(pairs >> 16)};
}

inline Floats pick(const float* quad, Words positions) {
  return _mm512_permutevar_ps(_mm512_broadcast_f32x4(load<__m128>(quad)), __m512i(positions));
}

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

#ifdef __AVX512BF16__
#define JAX_MMA_HAS_DOT_PRODUCTS

// For each lane, the lane of `table` that the four lowest bits of its key name.
inline Words look_up(Words table, Words keys) {
  return Words(_mm512_permutexvar_epi32(__m512i(keys), __m512i(table)));
}

// Each byte of the result is the one of the eight at `source` that its byte of `positions` names.
inline Words pick_bytes(const void* source, Words positions) {
  return Words(_mm512_shuffle_epi8(_mm512_set1_epi64(load<int64_t>(source)), __m512i(positions)));
}

// Adds the two products of each lane's bf16 pairs, in f32.
inline Floats dot_bf16(Words a, Words b, Floats sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

// Adds the four products of each lane's bytes.
inline Integers dot_bytes(Words unsigned_bytes, Words signed_bytes, Integers sum) {
  return Integers(
      _mm512_dpbusd_epi32(__m512i(sum), __m512i(unsigned_bytes), __m512i(signed_bytes)));
}
#endif

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
