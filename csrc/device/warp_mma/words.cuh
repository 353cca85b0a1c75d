// Runs of 32-bit words: moving them with the widest accesses, and finding pairs of values in them.
#pragma once

#include "arch/memory.cuh"
#include "common/conversion.cuh"
#include "common/layouts.cuh"

namespace jax_mma {

// A run of kCount words is aligned to the largest power of two that divides its size, up to 16
// bytes.
template <uint32_t kCount>
constexpr uint32_t kWordsPerAccess = kCount % 4 == 0   ? 4
                                     : kCount % 2 == 0 ? 2
                                                       : 1;

// `load(byte_offset, Words<n>{})` returns n words.
template <uint32_t kCount, class Load>
JAX_MMA_DEVICE Words<kCount> gather_words(Load load) {
  using Access = Words<kWordsPerAccess<kCount>>;
  Array<Access, kCount / kWordsPerAccess<kCount>> accesses;
#pragma unroll
  for (uint32_t i = 0; i < kCount / kWordsPerAccess<kCount>; ++i) {
    accesses[i] = load(i * uint32_t{sizeof(Access)}, Access{});
  }
  return arch::bit_cast<Words<kCount>>(accesses);
}

// `store(byte_offset, Words<n>)` takes n words.
template <uint32_t kCount, class Store>
JAX_MMA_DEVICE void scatter_words(Words<kCount> words, Store store) {
  using Access = Words<kWordsPerAccess<kCount>>;
  const auto accesses = arch::bit_cast<Array<Access, kCount / kWordsPerAccess<kCount>>>(words);
#pragma unroll
  for (uint32_t i = 0; i < kCount / kWordsPerAccess<kCount>; ++i) {
    store(i * uint32_t{sizeof(Access)}, accesses[i]);
  }
}

// Returns values `value` and `value + 1` of a run along K.
template <class Element, bool kIsBlock, uint32_t kCount>
JAX_MMA_DEVICE Pair<Element> pair_from_k_run(const Words<kCount>& words, uint32_t value) {
  constexpr uint32_t kBits = kBitsOf<Element>;
  const uint32_t word = value * kBits / 32, shift = value * kBits % 32;
  if constexpr (kBits >= 16) {
    return arch::bit_cast<Array<Pair<Element>, 16 * kCount / kBits>>(words)[value / 2];
  } else if constexpr (kBits == 8) {
    return {arch::permute_bytes(words[word], 0, shift ? 0x0302 : 0x0100)};
  } else if constexpr (kBits == 4 && kIsBlock) {
    return {words[Block<Element>::word_of_4_bit(value)] >> Block<Element>::shift_of_4_bit(value)};
  } else if constexpr (kBits == 4) {
    return {arch::permute_bytes(words[word], words[word] >> 4, 0x0400 + 0x0101 * (shift / 8))};
  } else {
    const bool straddles = shift + 2 * kBits > 32;
    const uint32_t both = words[word] >> shift | (straddles ? words[word + 1] << (32 - shift) : 0);
    return {arch::permute_bytes(both, both >> kBits, 0x0400)};
  }
}

// Returns four 4-bit values of a run along K, from `value` on, in the low nibbles of four bytes.
// In share 1 of a block, `value` counts from the middle.
template <class Element, bool kIsBlock, uint32_t kCount>
JAX_MMA_DEVICE uint32_t nibbles_from_k_run(const Words<kCount>& words, uint32_t value,
                                           uint32_t share) {
  static_assert(kBitsOf<Element> == 4);
  if constexpr (kIsBlock) {
    // The shift comes last, so that the values in the high nibbles share the permutation.
    const uint32_t word = Block<Element>::word_of_4_bit(value);
    const uint32_t shift = Block<Element>::shift_of_4_bit(value);
    const uint32_t selector = 0x6420 + 0x1111 * (shift / 8 + share);
    return arch::permute_bytes(words[word], words[word + 1], selector) >> shift % 8;
  } else {
    const uint32_t word = words[value / 8];
    return arch::permute_bytes(word, word >> 4, value % 8 ? 0x7362 : 0x5140);
  }
}

// Returns element `mn` of two runs along M or N, which lie at successive k.
template <class Element, uint32_t kCount>
JAX_MMA_DEVICE Pair<Element> pair_from_mn_runs(const Words<kCount>& first,
                                               const Words<kCount>& second, uint32_t mn) {
  constexpr uint32_t kBits = kBitsOf<Element>;
  if constexpr (kBits >= 32) {
    using Run = Array<Element, 32 * kCount / kBits>;
    return {arch::bit_cast<Run>(first)[mn], arch::bit_cast<Run>(second)[mn]};
  } else {
    const uint32_t word = mn * kBits / 32, bit = mn * kBits % 32;
    return {arch::permute_bytes(first[word], second[word], bit < 16 ? 0x5410 : 0x7632) >> bit % 16};
  }
}

template <class Element, uint32_t kPairs>
JAX_MMA_DEVICE auto words_of(const Array<Pair<Element>, kPairs>& pairs) {
  Words<kPairs * kBitsOf<Element> / 16> words;
  if constexpr (kBitsOf<Element> >= 16) {
    words = arch::bit_cast<decltype(words)>(pairs);
  } else {
#pragma unroll
    for (uint32_t i = 0; i < kPairs / 2; ++i) {
      words[i] = widen_quad<Element>(pairs[2 * i], pairs[2 * i + 1]);
    }
  }
  return words;
}

// Returns a 2:4 quad's four elements, from its kept pair and the low four bits of `index`.
template <class Element>
JAX_MMA_DEVICE Array<Pair<Element>, 2> expand_quad(Pair<Element> kept, uint32_t index) {
  const uint32_t first = index & 3, second = index >> 2 & 3;
  if constexpr (kBitsOf<Element> >= 32) {
    const auto at = [&](uint32_t position) {
      return first == position ? kept.first : second == position ? kept.second : 0;
    };
    return {Pair<Element>{at(0), at(1)}, Pair<Element>{at(2), at(3)}};
  } else {
    return arch::bit_cast<Array<Pair<Element>, 2>>(uint64_t{kept.halves & 0xFFFF} << 16 * first |
                                                   uint64_t{kept.halves >> 16} << 16 * second);
  }
}

}  // namespace jax_mma
