// What the kernel computes: output[token, row] = sum over k of weight[row, k] * tokens[token, k].
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_mma::cpu {

enum class Type { kF32, kF16, kBF16, kE4M3, kE5M2, kS32, kS8, kS4 };

constexpr int bits_of(Type type) {
  using enum Type;
  if (type == kF32 || type == kS32) return 32;
  if (type == kF16 || type == kBF16) return 16;
  return type == kS4 ? 4 : 8;
}

constexpr int values_per_block(Type weight) { return bits_of(weight) <= 8 ? 16 : 8; }

// 4-bit values are stored 32 together. They count as two blocks, so that each can have a scale.
constexpr int blocks_stored_together(Type weight) { return weight == Type::kS4 ? 2 : 1; }

inline constexpr int kIndexWordK = 16;

struct Types {
  Type weight, tokens, accumulator;

  bool operator==(const Types&) const = default;
};

// One pair of matrices. jax_mma/arrays/sparse.py defines the weight's layout.
struct Product {
  const std::byte* values;  // [block, row, value]
  const uint16_t* indices;  // [k / 16, row]
  const float* scales;      // [group, row], or null
  const std::byte* tokens;  // [token, k]
  std::byte* output;        // [token, row]
  int64_t rows;
  // This does not count the weight's padding.
  int64_t k;
  // This much of K shares a scale. It is whole blocks, or all of K.
  int64_t group_size;
  // A bf16 output is rounded from the finished f32 accumulators.
  Type output_type;
};

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// A rectangle of the output, which one thread computes over all of K.
struct Task {
  Range tokens, rows;
};

// A task's totals stay on its thread's stack. Rounded up to whole tiles, they must fit this bound.
inline constexpr int64_t kMaxTaskOutputs = 32 * 1024;
// Every tile's rows and tokens divide this.
inline constexpr int64_t kMaxTile = 16;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// How many tokens the tiles of a task cover.
constexpr int64_t padded_tokens(int64_t tokens) {
  return tokens <= 2 ? tokens : round_up(tokens, 4);
}

using Kernel = void (*)(const Product&, const Task&);

}  // namespace jax_mma::cpu
