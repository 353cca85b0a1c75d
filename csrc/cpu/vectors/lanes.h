// Vectors of 32-bit lanes, as wide as the compiler's flags allow. Operators work lane by lane, and
// a cast between these types keeps the bits.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <utility>

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

inline constexpr int kLanes = JAX_MMA_LANES;

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
// This has one narrower element for each lane.
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

// Lane i holds `function(i)`.
template <class Function>
constexpr Words for_each_lane(Function function) {
  return [&]<uint32_t... kLane>(std::integer_sequence<uint32_t, kLane...>) {
    return Words{uint32_t(function(kLane))...};
  }(std::make_integer_sequence<uint32_t, kLanes>());
}

inline constexpr Words kLaneNumbers = for_each_lane([](uint32_t lane) { return lane; });

// These four words, in each 16 bytes of a vector.
constexpr Words repeated(std::array<uint32_t, 4> words) {
  return for_each_lane([&](uint32_t lane) { return words[lane % 4]; });
}

template <class Vector>
struct EvenAndOdd {
  Vector even, odd;
};

template <class Value>
inline Value load(const void* source) {
  Value value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

inline Floats to_floats(Integers integers) { return __builtin_convertvector(integers, Floats); }

// The same value. Without this, GCC puts off an accumulator's additions and spills the products.
template <class Vector>
inline Vector in_register(Vector vector) {
#ifdef __AVX2__
  asm("" : "+v"(vector));
#endif
  return vector;
}

// Rounds to nearest, and to even in a tie.
inline HalfWords to_bf16(Floats floats) {
  const Words bits = Words(floats), is_nan = Words(floats != floats);
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector((is_nan & 0x7fc0) | (~is_nan & rounded), HalfWords);
}

// Calls body(0) to body(kCount - 1) with constants, so that arrays they index stay in registers.
template <int kCount, class Body>
inline void unrolled(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(std::integral_constant<int, kIndex>()), ...);
  }(std::make_integer_sequence<int, kCount>());
}

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
