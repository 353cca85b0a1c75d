// The ways to multiply a block by one token's activations.
//
// A block is consumed in fragments, each of which is what one instruction multiplies. A fragment
// holds its weights and the positions of the activations that face them, so it is decoded once and
// serves every token of a tile. Activations at pruned positions are never picked, so Inf or NaN
// there has no effect.
//
// Each arithmetic has `fragment`, which decodes fragment i, and `add`, which adds its products to
// an accumulator. kZero is how it wants an activation of zero to be staged.
#pragma once

#include "block.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

struct Fragment {
  Words weights, positions;
};

// This multiplies a weight of any type, widened to f32.
struct FloatArithmetic {
  using Activation = float;
  using Accumulator = Floats;
  static constexpr int kFragmentValues = 1;
  static constexpr Activation kZero = 0;

  static Fragment fragment(const auto& block, int i) {
    return {Words(block.value(i)), block.positions() >> 2 * i};
  }

  static Accumulator add(Accumulator accumulator, Fragment fragment, int i,
                         const Activation* activations) {
    const float* quad = activations + i / 2 * 4;
    return multiply_add(pick(quad, fragment.positions), Floats(fragment.weights), accumulator);
  }
};

#ifdef JAX_MMA_HAS_DOT_PRODUCTS

// What each of the 16 possible indices of a quad means. A quad is four elements along K.
inline constexpr Words kFirstPosition = kLaneNumbers & 3, kSecondPosition = kLaneNumbers >> 2;

// This multiplies both kept values of a quad at once.
struct Bf16Arithmetic {
  using Activation = uint16_t;
  using Accumulator = Floats;
  static constexpr int kFragmentValues = 2;
  static constexpr Activation kZero = 0;

  static Fragment fragment(const auto& block, int i) {
    // Position p is bytes 2p and 2p + 1 of the quad.
    constexpr Words kBytes = kFirstPosition * 0x0202 + kSecondPosition * 0x02020000 + 0x01000100;
    return {block.bf16_pair(i), look_up(kBytes, block.positions() >> 4 * i)};
  }

  static Accumulator add(Accumulator accumulator, Fragment fragment, int i,
                         const Activation* activations) {
    return dot_bf16(pick_bytes(activations + 4 * i, fragment.positions), fragment.weights,
                    accumulator);
  }
};

// This multiplies the four kept values of two quads at once.
struct Int8Arithmetic {
  using Activation = uint8_t;
  using Accumulator = Integers;
  static constexpr int kFragmentValues = 4;
  // The instruction wants one unsigned operand, so activations are staged with their sign bit
  // flipped, which adds 128. The kernel then subtracts the result for a token of zeros.
  static constexpr Activation kZero = 0x80;

  static Fragment fragment(const auto& block, int i) {
    constexpr Words kLowBytes = kFirstPosition + (kSecondPosition << 8);
    // The second quad lies four bytes further on.
    constexpr Words kHighBytes = (kLowBytes + 0x0404) << 16;
    return {block.int8_quad(i), look_up(kLowBytes, block.positions() >> 8 * i) |
                                    look_up(kHighBytes, block.positions() >> (8 * i + 4))};
  }

  static Accumulator add(Accumulator accumulator, Fragment fragment, int i,
                         const Activation* activations) {
    return dot_bytes(pick_bytes(activations + 8 * i, fragment.positions), fragment.weights,
                     accumulator);
  }

  static Accumulator add_zeros(Accumulator accumulator, Fragment fragment) {
    return dot_bytes(Words{} + kZero * 0x01010101u, fragment.weights, accumulator);
  }
};

#endif

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
