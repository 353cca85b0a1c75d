// The vector layer for AVX2 with FMA and F16C. portable.h says what each of the common functions
// does.
#pragma once

#include <immintrin.h>

#include "lanes.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

inline constexpr int kTileTokens = 4;  // half of the 16 registers
inline constexpr bool kShufflesFast = true;

inline Words load_widened(const uint16_t* source) {
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(source)));
}

inline Words load_widened(const uint8_t* source) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
}

inline Words broadcast_16_bytes(const void* source) {
  return Words(_mm256_broadcastsi128_si256(load<__m128i>(source)));
}

inline Words load_strided(const std::byte* source, int64_t stride) {
  // On AMD's processors this has twice the throughput of an insertion.
  return Words(_mm256_blend_epi32(__m256i(broadcast_16_bytes(source)),
                                  __m256i(broadcast_16_bytes(source + stride)), 0xf0));
}

inline Words load_twice(const std::byte* source, int64_t) {
  constexpr Words kBytes = 0x03020100 + kLaneNumbers / 2 * 0x04040404;
  return Words(_mm256_shuffle_epi8(__m256i(broadcast_16_bytes(source)), __m256i(kBytes)));
}

inline Words look_up(Words table, Words keys) {
  return Words(_mm256_permutevar8x32_epi32(__m256i(table), __m256i(keys)));
}

template <int kBytes>
inline std::array<Words, 2> zip(Words first, Words second) {
  const auto a = __m256i(first), b = __m256i(second);
  if (kBytes == 1) return {Words(_mm256_unpacklo_epi8(a, b)), Words(_mm256_unpackhi_epi8(a, b))};
  if (kBytes == 2) return {Words(_mm256_unpacklo_epi16(a, b)), Words(_mm256_unpackhi_epi16(a, b))};
  return {Words(_mm256_unpacklo_epi32(a, b)), Words(_mm256_unpackhi_epi32(a, b))};
}

inline Words shuffle_bytes(Words bytes, Words positions) {
  return Words(_mm256_shuffle_epi8(__m256i(bytes), __m256i(positions)));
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

// With the intrinsic, GCC moves accumulators from register to register, which costs a tile 3%.
inline Floats multiply_add(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

#define JAX_MMA_HAS_INTEGER_DOTS

// Adds the two products of each lane's int16 pairs.
inline Integers dot_int16(Words a, Words b, Integers sum) {
#ifdef __AVXVNNI__
  return Integers(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
#else
  return sum + Integers(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#endif
}

#ifdef __AVXVNNI__
#define JAX_MMA_HAS_VNNI

// Adds the four products of each lane's bytes.
inline Integers dot_bytes(Words unsigned_bytes, Words signed_bytes, Integers sum) {
  return Integers(
      _mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(unsigned_bytes), __m256i(signed_bytes)));
}
#endif

// The sums of each two products of bytes. They saturate at 16 bits.
inline Shorts dot_byte_pairs(Words unsigned_bytes, Words signed_bytes) {
  return Shorts(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}

// The eight bytes at `source`, all over a vector.
inline Words broadcast_8_bytes(const void* source) {
  return Words(_mm256_set1_epi64x(load<int64_t>(source)));
}

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
