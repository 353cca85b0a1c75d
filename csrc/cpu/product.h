// What the kernel computes: output[token, row] = sum over k of weight[row, k] * tokens[token, k].
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>

#include "steps.h"

namespace jax_mma::cpu {

enum class Type { kF32, kF16, kBF16, kE4M3, kE5M2, kE8M0, kE2M1, kS32, kS16, kS8, kU8, kS4, kU4 };

constexpr int bits_of(Type type) {
  using enum Type;
  if (type == kF32 || type == kS32) return 32;
  if (type == kF16 || type == kBF16 || type == kS16) return 16;
  return type == kE2M1 || type == kS4 || type == kU4 ? 4 : 8;
}

// A run of 4-bit elements is filled up to a whole byte.
constexpr int64_t bytes_of(Type type, int64_t count) { return (count * bits_of(type) + 7) / 8; }

constexpr bool is_integer(Type type) { return type >= Type::kS32; }

enum class Layout {
  kSparse,  // [block, row, value], which jax_mma/arrays/blocked.py defines
  kKMajor,  // [row, k]
  kMMajor,  // [k, row]
};

// How many values of a row lie together in a 2:4 weight.
constexpr int values_per_block(Type weight) {
  return bits_of(weight) <= 8 ? 128 / bits_of(weight) : 8;
}

// K is cut into iterations, and those into steps. A step has one word of 2:4 indices for each row,
// and is the least that can have its own scale.
inline constexpr int kStepK = 16;
inline constexpr int kIterationK = 128;
inline constexpr int kIterationSteps = kIterationK / kStepK;

// A matrix with an element for each row of the weight, or for each few. Its columns are the groups
// for scales and zero points, and the tokens for a term. Positions count elements.
struct RowTable {
  const std::byte* buffer = nullptr;
  Type type = Type::kF32;
  int64_t buffer_size = 0, first = 0, row_stride = 0, column_stride = 0;
  int64_t group_rows = 1;
};

// One pair of matrices.
struct Product {
  Type weight_type, token_type, sum_type;
  int64_t rows, token_count;
  int64_t k;           // without the weight's padding
  int64_t group_size;  // a multiple of kStepK, or all of K
  int64_t group_count;

  const std::byte* values;
  // A dense weight is runs along its contiguous axis, which begin this many values apart.
  int64_t run_stride;
  int first_value;  // 1 if a dense 4-bit weight begins in the middle of a byte, and otherwise 0
  const uint16_t* indices;  // [step, row]
  RowTable scales, zero_points;
  const std::byte* tokens;    // [token, k]
  const float* token_scales;  // [token, group], or null
  std::byte* packed_tokens;   // [iteration, token, kIterationK]
  // A bit for each of the problem's terms that multiplies the sums before any step sees them.
  uint32_t scale_terms;
};

inline constexpr int kMaxProducts = 2;
inline constexpr int kMaxTerms = 12;

// One matrix of the output. A gate has two products, which share their tokens.
struct Problem {
  Product products[kMaxProducts];
  RowTable terms[kMaxTerms];
  const Step* steps;  // The last gives the output.
  int product_count, term_count, step_count;
  Type output_type;
  std::byte* output;  // [token, row]
};

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// A range, cut into pieces of `length` for a loop. The last may be shorter.
struct Pieces {
  Range rest;
  int64_t length;

  Pieces begin() const { return *this; }
  std::default_sentinel_t end() const { return {}; }
  bool operator==(std::default_sentinel_t) const { return rest.size() <= 0; }
  void operator++() { rest.begin += length; }
  Range operator*() const { return {rest.begin, std::min(rest.begin + length, rest.end)}; }
};

// A rectangle of the output, which one thread computes over all of K.
struct Task {
  Range tokens, rows;
};

// A task's totals stay on its thread's stack. Rounded up to whole tiles, those of all its products
// must fit this bound.
inline constexpr int64_t kMaxTaskOutputs = 32 * 1024;
// Tasks begin at multiples of this, which are whole tiles for every instruction set.
inline constexpr int64_t kTaskRowMultiple = 32;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The type of the packed tokens names the arithmetic.
struct Variant {
  Layout layout;
  Type weight;
  bool has_zero_points;
  Type packed;
};

struct Kernel {
  void (*pack)(const Product&, Range tokens) = nullptr;
  void (*multiply)(const Problem&, const Task&) = nullptr;
};

}  // namespace jax_mma::cpu
