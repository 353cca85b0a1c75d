#include "numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace jax_mma::emulator {
namespace {

// A floating type narrower than float, with IEEE 754's subnormals and bias.
struct Format {
  int exponent_bits, fraction_bits;
  uint32_t overflow = 0;  // what a magnitude that is too large is encoded as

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

  // AMD's FNUZ variant has no infinity, a bias that is one larger, and NaN in place of minus zero.
  float fnuz_value(uint32_t bits) const { return bits == sign() ? NAN : finite_value(bits) / 2; }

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
constexpr Format kE2m3{2, 3}, kE3m2{3, 2}, kE2m1{2, 1};

template <class T>
T read_as(const void* elements, size_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(elements) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void write_as(void* elements, size_t index, T value) {
  std::memcpy(static_cast<char*>(elements) + index * sizeof(T), &value, sizeof(T));
}

uint64_t read_bits(const void* elements, size_t index, uint32_t width) {
  switch (width) {
    case 64: return read_as<uint64_t>(elements, index);
    case 32: return read_as<uint32_t>(elements, index);
    case 16: return read_as<uint16_t>(elements, index);
    case 8: return read_as<uint8_t>(elements, index);
  }
  const uint32_t first = index * width, last = first + width - 1;
  const uint32_t bytes =
      read_as<uint8_t>(elements, first / 8) | read_as<uint8_t>(elements, last / 8) << 8;
  return bytes >> first % 8 & ((1u << width) - 1);
}

}  // namespace

double decode(Type type, unsigned long long bits) {
  const uint32_t word = bits;
  switch (type) {
    case Type::f64: return std::bit_cast<double>(bits);
    case Type::f32: return std::bit_cast<float>(word);
    case Type::tf32: return std::bit_cast<float>(word >> 13 << 13);
    case Type::f16: return kF16.value(word);
    case Type::bf16: return std::bit_cast<float>(word << 16);
    case Type::e4m3: return (word & 0x7F) == 0x7F ? NAN : kE4m3.finite_value(word);  // no infinity
    case Type::e5m2: return kE5m2.value(word);
    case Type::e4m3fnuz: return kE4m3.fnuz_value(word);
    case Type::e5m2fnuz: return kE5m2.fnuz_value(word);
    case Type::e2m3: return kE2m3.finite_value(word);
    case Type::e3m2: return kE3m2.finite_value(word);
    case Type::e2m1: return kE2m1.finite_value(word);
    case Type::s32: return static_cast<int32_t>(word);
    case Type::s8: return static_cast<int8_t>(word);
    case Type::u8: return word;
  }
  __builtin_unreachable();
}

double read_element(Type type, const void* registers, size_t index) {
  return decode(type, read_bits(registers, index, bits_of(type)));
}

void write_element(Type type, void* registers, size_t index, double value) {
  switch (type) {
    case Type::f64: return write_as<double>(registers, index, value);
    case Type::f32: return write_as<float>(registers, index, value);
    case Type::s32: return write_as<uint32_t>(registers, index, static_cast<int64_t>(value));
    default: return write_as<uint16_t>(registers, index, encode(type, value));
  }
}

double flushed(Type type, double value) {
  return std::abs(value) < (type == Type::f16 ? 0x1p-14 : 0x1p-126) ? 0 : value;
}

unsigned encode(Type type, double value) {
  if (is_fp8(type)) return (type == Type::e4m3 ? kE4m3 : kE5m2).nearest(value);
  return (type == Type::f16 ? kF16 : kBf16).nearest(value);
}

unsigned multiply_add(Type type, unsigned a, unsigned b, unsigned c) {
  const double product = decode(type, a) * decode(type, b), addend = decode(type, c);
  const double sum = product + addend;
  // A tiny addend vanishes from the sum, but must still break a tie in the product.
  const bool vanished = sum == product && addend != 0 && std::isfinite(sum);
  return encode(type, vanished ? std::nextafter(sum, addend * INFINITY) : sum);
}

}  // namespace jax_mma::emulator
