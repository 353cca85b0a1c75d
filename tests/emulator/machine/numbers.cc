#include "numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace jax_mma::emulator {
namespace {

// A floating type narrower than float, with IEEE 754's subnormals and bias.
struct Format {
  int exponent_bits, fraction_bits;
  uint32_t overflow;  // what a magnitude that is too large is encoded as

  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  constexpr uint32_t sign() const { return 1u << (exponent_bits + fraction_bits); }
  constexpr uint32_t infinity() const { return sign() - (1u << fraction_bits); }

  // Reads the largest exponent like any other.
  float finite_value(uint32_t bits) const {
    const uint32_t as_float = (bits & (sign() - 1)) << (23 - fraction_bits);
    const float rebias = std::bit_cast<float>((2 * 127 - bias()) << 23);
    return std::bit_cast<float>(as_float) * (bits & sign() ? -rebias : rebias);
  }

  float value(uint32_t bits) const {
    const uint32_t magnitude = bits & (sign() - 1);
    if (magnitude < infinity()) return finite_value(bits);
    return magnitude > infinity() ? NAN : bits & sign() ? -INFINITY : INFINITY;
  }

  uint32_t nearest(double value) const {
    if (std::isnan(value)) return sign() - 1;
    const uint32_t sign_bit = std::signbit(value) ? sign() : 0;
    if (std::isinf(value)) return sign_bit | overflow;
    const int exponent = std::max(std::ilogb(value), 1 - bias());
    const uint32_t significand = std::rint(std::ldexp(std::abs(value), fraction_bits - exponent));
    // The significand's leading bit adds one to the exponent, or two if rounding carried.
    return sign_bit | std::min(((exponent + bias() - 1) << fraction_bits) + significand, overflow);
  }
};

constexpr Format kF16{5, 10, 0x7C00}, kBf16{8, 7, 0x7F80}, kE4m3{4, 3, 0x7E}, kE5m2{5, 2, 0x7B};

}  // namespace

float decode(Type type, unsigned bits) {
  switch (type) {
    case Type::f16: return kF16.value(bits);
    case Type::bf16: return std::bit_cast<float>(bits << 16);
    case Type::tf32: return std::bit_cast<float>(bits >> 13 << 13);
    case Type::e4m3: return (bits & 0x7F) == 0x7F ? NAN : kE4m3.finite_value(bits);  // no infinity
    case Type::e5m2: return kE5m2.value(bits);
    case Type::s8: return static_cast<int8_t>(bits);
    case Type::u8: return bits;
  }
  __builtin_unreachable();
}

void decode_packed(Type type, uint32_t word, double* values, uint32_t stride) {
  const uint32_t width = 8 * bytes_of(type);
  for (uint32_t shift = 0; shift < 32; shift += width, values += stride) {
    *values = decode(type, word >> shift & ~0u >> (32 - width));
  }
}

unsigned encode(Type type, double value) {
  if (is_fp8(type)) return (type == Type::e4m3 ? kE4m3 : kE5m2).nearest(value);
  return (type == Type::f16 ? kF16 : kBf16).nearest(value);
}

unsigned multiply_add(Type type, unsigned a, unsigned b, unsigned c) {
  const double product = double{decode(type, a)} * decode(type, b), addend = decode(type, c);
  const double sum = product + addend;
  // A tiny addend vanishes from the sum, but must still break a tie in the product.
  const bool vanished = sum == product && addend != 0 && std::isfinite(sum);
  return encode(type, vanished ? std::nextafter(sum, addend * INFINITY) : sum);
}

}  // namespace jax_mma::emulator
