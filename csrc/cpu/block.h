// One storage block of the weight, for as many rows as there are lanes.
//
// In memory a row's values lie together. Here they are transposed, so that a lane is a row. The
// accumulators then need no reduction across lanes, and all lanes choose among the same four
// activations.
#pragma once

#include "product.h"
#include "vectors.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

// Vector i of the result holds word i of every kCount words.
template <size_t kCount>
inline std::array<Words, kCount> deinterleave(const std::array<Words, kCount>& vectors) {
  if constexpr (kCount == 1) {
    return vectors;
  } else {
    std::array<Words, kCount / 2> even, odd;
    unrolled<kCount / 2>([&](int i) {
      const auto unzipped = unzip(vectors[2 * i], vectors[2 * i + 1]);
      even[i] = unzipped.even;
      odd[i] = unzipped.odd;
    });
    even = deinterleave(even);
    odd = deinterleave(odd);
    std::array<Words, kCount> columns;
    unrolled<kCount>([&](int i) { columns[i] = (i % 2 ? odd : even)[i / 2]; });
    return columns;
  }
}

template <Type kType>
class Block {
 public:
  static constexpr int kValues = values_per_block(kType);
  static constexpr int kK = 2 * kValues;
  static constexpr int kStoredTogether = blocks_stored_together(kType);
  static constexpr int kRowBytes = kStoredTogether * kValues * bits_of(kType) / 8;
  static constexpr int kIndexWords = kK / kIndexWordK;

  // `sub_block` chooses among the blocks that are stored together.
  Block(const std::byte* values, int sub_block, const uint16_t* indices, int64_t index_stride) {
    unrolled<kWords>([&](int i) { words_[i] = load<Words>(values + i * sizeof(Words)); });
    words_ = deinterleave(words_);
    if constexpr (kStoredTogether > 1)
      unrolled<kWords>([&](int i) { words_[i] >>= 8 * sub_block; });
    positions_ = load_widened(indices);
    if constexpr (kIndexWords == 2) positions_ |= load_widened(indices + index_stride) << 16;
    positions_ ^= kIndexFlip;
  }

  // Bits 2i and 2i + 1 are the position of value i within its quad.
  Words positions() const { return positions_; }

  // Value i of each row.
  Floats value(int i) const {
    if constexpr (kType == Type::kF32) {
      return Floats(words_[i]);
    } else if constexpr (kType == Type::kBF16) {
      return Floats(i % 2 ? words_[i / 2] & 0xffff0000 : words_[i / 2] << 16);
    } else if constexpr (kType == Type::kF16) {
      const auto [even, odd] = widen_f16(words_[i / 2]);
      return i % 2 ? odd : even;
    } else if constexpr (kType == Type::kE4M3 || kType == Type::kE5M2) {
      const auto [even, odd] = widen_fp8(words_[i / 4] << (i % 2 ? 0 : 8));
      return i / 2 % 2 ? odd : even;
    } else {
      return to_floats(integer(i));
    }
  }

  // Values 2i and 2i + 1 of each row, as bf16.
  Words bf16_pair(int i) const {
    if constexpr (kType == Type::kBF16) {
      return words_[i];
    } else {
      static_assert(bits_of(kType) <= 8, "the low half of the value as f32 must be zero");
      return Words(value(2 * i)) >> 16 | Words(value(2 * i + 1));
    }
  }

  // Values 4i to 4i + 3 of each row, as int8.
  Words int8_quad(int i) const {
    if constexpr (kType == Type::kS8) return words_[i];
    Words quad = {};
    unrolled<4>([&](int byte) { quad |= Words(integer(4 * i + byte) & 0xff) << 8 * byte; });
    return quad;
  }

 private:
  Integers integer(int i) const {
    if constexpr (kType == Type::kS8) {
      return Integers(words_[i / 4] << (24 - i % 4 * 8)) >> 24;
    } else {
      static_assert(kType == Type::kS4);
      // Value 8a + 2t + j is nibble 4j + a of word t.
      return Integers(words_[i / 2 % 4] << (28 - 4 * (i % 2 * 4 + i / 8))) >> 28;
    }
  }

  // Widens the high byte of each half of a lane. It goes through f16, which has its sign in the
  // same place and no fewer bits in either field.
  static EvenAndOdd<Floats> widen_fp8(Words pairs) {
    if constexpr (kType == Type::kE5M2) return widen_f16(pairs & 0xff00ff00);
    const Words magnitudes = pairs >> 1 & 0x3f803f80;
    // Only NaN, whose magnitude is all ones, carries this far.
    const Words nans = (magnitudes + 0x00800080) & 0x40004000;
    const auto [even, odd] = widen_f16((pairs & 0x80008000) | nans | magnitudes);
    constexpr float kBiasDifference = 1 << (15 - 7);
    return {even * kBiasDifference, odd * kBiasDifference};
  }

  static constexpr int kWords = kRowBytes / 4;
  // Each quad's index is stored XOR 4.
  static constexpr uint32_t kIndexFlip = 0x44444444;

  std::array<Words, kWords> words_;
  Words positions_;
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
