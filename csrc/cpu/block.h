// One block of the weight's depth, for as many rows as there are lanes.
//
// In memory a row's values lie together. Here they are transposed, so that a lane is a row: sums
// then need no reduction across lanes, and all lanes choose among the same four activations.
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
      even[i] = unzipped.even, odd[i] = unzipped.odd;
    });
    even = deinterleave(even), odd = deinterleave(odd);
    std::array<Words, kCount> columns;
    unrolled<kCount>([&](int i) { columns[i] = (i % 2 ? odd : even)[i / 2]; });
    return columns;
  }
}

template <Type kType>
class Block {
 public:
  static constexpr int kValues = values_per_block(kType);
  static constexpr int kDepth = 2 * kValues;
  static constexpr int kRowBytes = kValues * bytes_of(kType);
  static constexpr int kIndexWords = kDepth / kDepthPerIndexWord;

  Block(const std::byte* values, const uint16_t* indices, int64_t index_stride) {
    unrolled<kWords>([&](int i) { words_[i] = load<Words>(values + i * sizeof(Words)); });
    words_ = deinterleave(words_);
    positions_ = load_widened(indices);
    if constexpr (kIndexWords == 2) positions_ |= load_widened(indices + index_stride) << 16;
    positions_ ^= kIndexFlip;
  }

  // Bits 2i and 2i + 1 are the position of value i within its group of four.
  Words positions() const { return positions_; }

  // Word i of each row, as it is stored.
  Words word(int i) const { return words_[i]; }

  // Value i of each row.
  Floats value(int i) const {
    if constexpr (kType == Type::kF32) {
      return Floats(word(i));
    } else if constexpr (kType == Type::kBF16) {
      return Floats(i % 2 ? word(i / 2) & 0xffff0000 : word(i / 2) << 16);
    } else if constexpr (kType == Type::kF16) {
      const auto [even, odd] = widen_f16(word(i / 2));
      return i % 2 ? odd : even;
    } else {
      static_assert(kType == Type::kS8);
      return to_floats(Integers(word(i / 4) << (24 - i % 4 * 8)) >> 24);
    }
  }

  // Values 2i and 2i + 1 of each row, as bf16.
  Words bf16_pair(int i) const {
    if constexpr (kType == Type::kBF16) {
      return word(i);
    } else {
      static_assert(kType == Type::kS8, "the low half of the value as f32 must be zero");
      return Words(value(2 * i)) >> 16 | Words(value(2 * i + 1));
    }
  }

 private:
  static constexpr int kWords = kRowBytes / 4;
  static constexpr uint32_t kIndexFlip = 0x44444444;  // each group's index is stored XOR 4

  std::array<Words, kWords> words_;
  Words positions_;
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
