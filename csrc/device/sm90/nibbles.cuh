// Conversion of 4-bit codes to 16-bit floats, four at a time. Decoding spends most of its
// instructions here.
#pragma once

#include "arch/warpgroup.cuh"
#include "common/conversion.cuh"

namespace jax_mma {

// Four codes in two bytes, which become two registers. The compiler shares the work between them.
// With kPairsInBytes each byte holds the pair
// of one register, and the bytes are laid out as 0, 1, 0, 1. Otherwise the low nibbles are one pair
// and the high nibbles the other, and the bytes are laid out as 0, 1, 1, 1.
template <class Element, bool kPairsInBytes>
struct Quad {
  uint32_t bytes;

  // The permutation that takes these two of eight bytes.
  static JAX_MMA_DEVICE uint32_t selector(uint32_t first, uint32_t second) {
    return kPairsInBytes ? first * 0x0101 + second * 0x1010 : first + second * 0x1110;
  }

  static JAX_MMA_DEVICE Quad of(uint32_t low, uint32_t high, uint32_t selector) {
    return {arch::permute_bytes_or_signs(low, high, selector)};
  }

  JAX_MMA_DEVICE Pair<Element> pair(uint32_t index) const {
    if (!kPairsInBytes) return {bytes >> 4 * index};
    return {arch::permute_bytes(bytes, bytes >> 4, 0x0400 + 0x0101 * index)};
  }
};

// The low byte of a 16-bit float that is otherwise zero counts units of the smallest subnormal. So
// a nibble is a number wherever in that byte it lies, and needs no shift. No factor is large enough
// to bring it all the way back, and the result is the code over 2^kSubnormalHeadroom.
template <class To>
constexpr uint32_t kSubnormalHeadroom = HalfFormat<To>::kMantissaBits - 1;

template <class To, class From, bool kPairsInBytes, class Adjustment>
JAX_MMA_DEVICE uint32_t widen_through_subnormals(Quad<From, kPairsInBytes> quad, uint32_t pair,
                                                 Adjustment adjustment) {
  using Format = HalfFormat<To>;
  constexpr uint32_t kSignBits = kIsUnsigned<From> ? 0 : in_both_halves(0x88);
  const uint32_t unit = Format::power_of_two(Format::kBias, adjustment);
  // Flipping its sign bit makes a code unsigned, like its zero point.
  const auto unsigned_codes = [](uint32_t bits, uint32_t mask) {
    return arch::mask_and_flip(bits, mask, mask & kSignBits);
  };
  uint32_t offset = Format::kSigns;
  if constexpr (Adjustment::kSubtracts) {
    const uint32_t zero_point = unsigned_codes(adjustment.halves, in_both_halves(0xF));
    offset = arch::multiply_add_pairs<To>(zero_point | Format::kSigns, unit, Format::kSigns);
  } else if constexpr (!kIsUnsigned<From>) {
    // The zero point is then 8, or 2^3, which changes only the exponent.
    constexpr uint32_t kLess =
        in_both_halves((kSubnormalHeadroom<To> - 3) << Format::kMantissaBits);
    offset += Format::power_of_two(0, adjustment) - kLess;
  }
  // Each half of this says how far up that half's nibble lies.
  const uint32_t shifts = kPairsInBytes ? 4 << 16 : in_both_halves(4 * pair);
  const uint32_t mask = 0xF << (shifts & 0xFFFF) | 0xF0000 << (shifts >> 16);
  const uint32_t codes = unsigned_codes(quad.bytes >> (kPairsInBytes ? 8 * pair : 0), mask);
  return arch::multiply_add_pairs<To>(codes, unit - (shifts << Format::kMantissaBits), offset);
}

// The magnitude of an fp4 code selects one of eight bytes, so a byte permutation looks up four
// codes at once: once for the low bytes of the results, and once for the high ones.
template <class To>
class Fp4Table {
 public:
  template <bool kPairsInBytes>
  JAX_MMA_DEVICE Pair<To> widen(Quad<e2m1, kPairsInBytes> quad, uint32_t pair) const {
    const uint32_t low = kBf16 ? arch::permute_bytes(first_low_, kLastLow, quad.bytes) : 0;
    const uint32_t negative = arch::permute_bytes(first_high_, kLastHigh, quad.bytes);
    // A code's sign bit asks for the sign of the selected byte, which is zero here.
    const uint32_t is_positive = arch::permute_bytes_or_signs(ones_, ones_, quad.bytes);
    const uint32_t selector = kPairsInBytes ? 0x5140 + 0x2222 * pair : 0x6240 + 0x1111 * pair;
    return {arch::permute_bytes(low, negative - 0x80 * is_positive, selector)};
  }

 private:
  // The first four values are -0, -0.5, -1 and -1.5, and the last four -2, -3, -4 and -6.
  static constexpr bool kBf16 = is_same_v<To, bf16>;
  static constexpr uint32_t kLastLow = 0xC0804000, kLastHigh = kBf16 ? 0xC0C0C0C0 : 0xC6C4C2C0;
  uint32_t first_low_ = arch::constant_in_register(0xC0800000);
  uint32_t first_high_ = arch::constant_in_register(kBf16 ? 0xBFBFBF80 : 0xBEBCB880);
  uint32_t ones_ = arch::constant_in_register(0x01010101);
};

}  // namespace jax_mma
