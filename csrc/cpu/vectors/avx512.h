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

inline constexpr int kTileTokens = 8;  // half of the 32 registers
inline constexpr bool kShufflesFast = true;

inline Words load_widened(const uint16_t* source) {
  return Words(_mm512_cvtepu16_epi32(load<__m256i>(source)));
}

inline Words load_widened(const uint8_t* source) {
  return Words(_mm512_cvtepu8_epi32(load<__m128i>(source)));
}

inline Words load_strided(const std::byte* source, int64_t stride) {
  __m512i words = _mm512_castsi128_si512(load<__m128i>(source));
  words = _mm512_mask_broadcast_i32x4(words, 0x00f0, load<__m128i>(source + stride));
  words = _mm512_mask_broadcast_i32x4(words, 0x0f00, load<__m128i>(source + 2 * stride));
  return Words(_mm512_mask_broadcast_i32x4(words, 0xf000, load<__m128i>(source + 3 * stride)));
}

inline Words broadcast_16_bytes(const void* source) {
  return Words(_mm512_broadcast_i32x4(load<__m128i>(source)));
}

inline Words load_twice(const std::byte* source, int64_t stride) {
  const __m256i words = _mm256_set_m128i(load<__m128i>(source + stride), load<__m128i>(source));
  return Words(_mm512_permutexvar_epi32(__m512i(kLaneNumbers / 2), _mm512_castsi256_si512(words)));
}

inline Words look_up(Words table, Words keys) {
  return Words(_mm512_permutexvar_epi32(__m512i(keys), __m512i(table)));
}

template <int kBytes>
inline std::array<Words, 2> zip(Words first, Words second) {
  const auto a = __m512i(first), b = __m512i(second);
  if (kBytes == 1) return {Words(_mm512_unpacklo_epi8(a, b)), Words(_mm512_unpackhi_epi8(a, b))};
  if (kBytes == 2) return {Words(_mm512_unpacklo_epi16(a, b)), Words(_mm512_unpackhi_epi16(a, b))};
  return {Words(_mm512_unpacklo_epi32(a, b)), Words(_mm512_unpackhi_epi32(a, b))};
}

inline Words shuffle_bytes(Words bytes, Words positions) {
  return Words(_mm512_shuffle_epi8(__m512i(bytes), __m512i(positions)));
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

#define JAX_MMA_HAS_INTEGER_DOTS

// Adds the two products of each lane's int16 pairs.
inline Integers dot_int16(Words a, Words b, Integers sum) {
#ifdef __AVX512VNNI__
  return Integers(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#else
  return sum + Integers(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#endif
}

#ifdef __AVX512VNNI__
#define JAX_MMA_HAS_VNNI

// Adds the four products of each lane's bytes.
inline Integers dot_bytes(Words unsigned_bytes, Words signed_bytes, Integers sum) {
  return Integers(
      _mm512_dpbusd_epi32(__m512i(sum), __m512i(unsigned_bytes), __m512i(signed_bytes)));
}
#endif

// The sums of each two products of bytes. They saturate at 16 bits.
inline Shorts dot_byte_pairs(Words unsigned_bytes, Words signed_bytes) {
  return Shorts(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
}

// The eight bytes at `source`, all over a vector.
inline Words broadcast_8_bytes(const void* source) {
  return Words(_mm512_set1_epi64(load<int64_t>(source)));
}

#ifdef __AVX512BF16__
#define JAX_MMA_HAS_BF16_DOTS

// As `look_up`, for the 32 halves of lanes.
inline Words look_up_halves(Words table, Words keys) {
  return Words(_mm512_permutexvar_epi16(__m512i(keys), __m512i(table)));
}

// Adds the two products of each lane's bf16 pairs, in f32.
inline Floats dot_bf16(Words a, Words b, Floats sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#endif

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
