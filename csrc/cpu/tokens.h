// Packs the tokens, so that a tile finds their activations at constant offsets and in its own type.
#pragma once

#include <algorithm>

#include "arithmetic.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

template <class Activation>
Activation* packed_at(const Product& product, int64_t token, int64_t k) {
  return reinterpret_cast<Activation*>(product.packed_tokens) + k * product.token_count +
         token * kIterationK;
}

template <class Arithmetic, bool kSplitsEvenAndOdd, class Element>
void pack_iteration(const Element* __restrict source,
                    typename Arithmetic::Activation* __restrict packed) {
  for (int first = 0; first < kIterationK; first += 8) {
    for (int i = 0; i < 8; ++i) {
      const int k = first + (kSplitsEvenAndOdd ? i % 4 * 2 + i / 4 : i);
      packed[first + i] = Arithmetic::packed(source[k]);
    }
  }
}

// Zeros lie beyond K. call.h refuses the types that do not convert.
template <class Arithmetic, bool kSplitsEvenAndOdd, class Element>
void pack_from(const Product& product, Range tokens) {
  if constexpr (requires { Arithmetic::packed(Element{}); }) {
    Element last[kIterationK] = {};
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      for (const Range k : Pieces{{0, product.k}, kIterationK}) {
        auto* source =
            reinterpret_cast<const Element*>(product.tokens) + token * product.k + k.begin;
        if (k.size() < kIterationK) {
          std::copy_n(source, k.size(), last);
          source = last;
        }
        pack_iteration<Arithmetic, kSplitsEvenAndOdd>(
            source, packed_at<typename Arithmetic::Activation>(product, token, k.begin));
      }
    }
  }
}

template <class Arithmetic, bool kSplitsEvenAndOdd>
void pack(const Product& product, Range tokens) {
  switch (product.token_type) {
    case Type::kBF16: return pack_from<Arithmetic, kSplitsEvenAndOdd, Bf16>(product, tokens);
    case Type::kS8: return pack_from<Arithmetic, kSplitsEvenAndOdd, int8_t>(product, tokens);
    case Type::kU8: return pack_from<Arithmetic, kSplitsEvenAndOdd, uint8_t>(product, tokens);
    default: return pack_from<Arithmetic, kSplitsEvenAndOdd, float>(product, tokens);
  }
}

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
