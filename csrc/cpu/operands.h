// The operands of one iteration along K, in the forms that a tile reads without any checks.
#pragma once

#include <algorithm>

#include "block.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

// With fewer blocks, more time goes to updating the totals. With more, there are too many streams
// for the memory system.
inline constexpr int kIterationBlocks = 8;
inline constexpr int kCacheLineBytes = 64;

// An iteration's blocks of the weight, from some row on.
template <Type kType>
struct Panel {
  static constexpr int kBlockK = Block<kType>::kK;
  static constexpr int kRowBytes = Block<kType>::kRowBytes;
  static constexpr int kIndexWords = Block<kType>::kIndexWords;
  static constexpr unsigned kStoredTogether = Block<kType>::kStoredTogether;

  const std::byte* values;
  const uint16_t* indices;
  const float* scales;  // or null
  int64_t stride;       // in rows
  int blocks;
  // Which of the blocks that are stored together at `values` comes first.
  int first_sub_block;

  static Panel of(const Product& product, Range k_range) {
    const int64_t block = k_range.begin / kBlockK, group = k_range.begin / product.group_size;
    return {.values = product.values + block / kStoredTogether * product.rows * kRowBytes,
            .indices = product.indices + block * product.rows * kIndexWords,
            .scales = product.scales ? product.scales + group * product.rows : nullptr,
            .stride = product.rows,
            .blocks = int(ceil_div(k_range.size(), kBlockK)),
            .first_sub_block = int(block % kStoredTogether)};
  }

  Panel from_row(int64_t row) const {
    const float* row_scales = scales ? scales + row : nullptr;
    return {values + row * kRowBytes, indices + row, row_scales, stride, blocks, first_sub_block};
  }

  int stored(int block) const {
    return kStoredTogether == 1 ? block : (first_sub_block + block) / kStoredTogether;
  }
  const std::byte* values_of(int block) const {
    return values + stored(block) * stride * kRowBytes;
  }
  const uint16_t* indices_of(int block) const { return indices + block * stride * kIndexWords; }

  Block<kType> load(int block) const {
    return {values_of(block), int((first_sub_block + block) % kStoredTogether), indices_of(block),
            stride};
  }

  // Unless this is inlined first, GCC drops the call as having no effect.
  [[gnu::always_inline]] void prefetch(int block) const {
    if (block >= blocks) return;
    const auto fetch = [](const void* base, int64_t bytes) __attribute__((always_inline)) {
      // The address is summed as an integer, because the last vector of rows reaches beyond the
      // array.
      __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + bytes));
    };
    for (int byte = 0; byte < kLanes * kRowBytes; byte += kCacheLineBytes) {
      fetch(values_of(block), byte);
    }
    for (int word = 0; word < kIndexWords; ++word) fetch(indices_of(block) + word * stride, 0);
  }
};

// Room for a copy of the weight's last few rows, filled up to a whole vector with zeros.
template <Type kType>
class EdgeRows {
  static constexpr int kRowBytes = Block<kType>::kRowBytes;
  static constexpr int kIndexWords = Block<kType>::kIndexWords;

 public:
  [[gnu::noinline]] Panel<kType> copy_of(const Panel<kType>& panel, int64_t rows) {
    *this = {};
    for (int block = 0; block < panel.blocks; ++block) {
      std::copy_n(panel.values_of(block), rows * kRowBytes,
                  values_ + panel.stored(block) * kLanes * kRowBytes);
    }
    for (int word = 0; word < panel.blocks * kIndexWords; ++word) {
      std::copy_n(panel.indices + word * panel.stride, rows, indices_ + word * kLanes);
    }
    if (panel.scales) std::copy_n(panel.scales, rows, scales_);
    const float* scales = panel.scales ? scales_ : nullptr;
    return {values_, indices_, scales, kLanes, panel.blocks, panel.first_sub_block};
  }

 private:
  std::byte values_[kIterationBlocks * kLanes * kRowBytes];
  uint16_t indices_[kIterationBlocks * kIndexWords * kLanes];
  float scales_[kLanes];
};

// A tile's activations, at constant offsets, with zeros beyond the last token and beyond K.
template <class Arithmetic, int kBlockK>
class StagedTokens {
  using Activation = typename Arithmetic::Activation;

 public:
  StagedTokens(const Product& product, Range tokens, Range k_range, int tile_tokens) {
    const auto* source = reinterpret_cast<const Activation*>(product.tokens);
    for (int token = 0; token < tile_tokens; ++token) {
      const int64_t start = (tokens.begin + token) * product.k;
      const int64_t end = token < tokens.size() ? k_range.end : 0;
      for (int64_t block = 0, k = k_range.begin; k < k_range.end; ++block, k += kBlockK) {
        auto& staged = activations_[block][token];
        if (k + kBlockK <= end) {
          std::memcpy(staged, source + start + k, sizeof staged);
        } else {
          for (int i = 0; i < kBlockK; ++i) staged[i] = k + i < end ? source[start + k + i] : 0;
        }
        if constexpr (Arithmetic::kZero != 0) {
          for (Activation& activation : staged) activation ^= Arithmetic::kZero;
        }
      }
    }
  }

  const Activation* at(int block, int token) const { return activations_[block][token]; }

 private:
  alignas(kCacheLineBytes) Activation activations_[kIterationBlocks][kTileTokens][kBlockK];
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
