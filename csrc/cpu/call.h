// The buffers and attributes of one custom call, checked, and cut into products.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "product.h"
#include "xla/ffi/api/ffi.h"

namespace jax_mma::cpu {

namespace ffi = xla::ffi;

using Sizes = ffi::Span<const int64_t>;

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

inline Type type_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Type::kF32;
    case ffi::F16: return Type::kF16;
    case ffi::BF16: return Type::kBF16;
    case ffi::F8E4M3FN: return Type::kE4M3;
    case ffi::F8E5M2: return Type::kE5M2;
    case ffi::F8E8M0FNU: return Type::kE8M0;
    case ffi::F4E2M1FN: return Type::kE2M1;
    case ffi::U16:
    case ffi::S16: return Type::kS16;
    case ffi::U8: return Type::kU8;
    case ffi::U4: return Type::kU4;
    case ffi::S32: return Type::kS32;
    case ffi::S8: return Type::kS8;
    case ffi::S4: return Type::kS4;
    default: throw std::invalid_argument("the CPU kernel was given a type that it does not know");
  }
}

inline bool has_shape(const ffi::AnyBuffer& buffer, std::initializer_list<int64_t> shape) {
  const Sizes actual = buffer.dimensions();
  return std::equal(actual.begin(), actual.end(), shape.begin(), shape.end());
}

inline bool is_one_of(Type type, std::initializer_list<Type> types) {
  return std::find(types.begin(), types.end(), type) != types.end();
}

inline int64_t size_in_bytes(const ffi::AnyBuffer& buffer) {
  return bytes_of(type_of(buffer), buffer.element_count());
}

inline int64_t matrix_size(const ffi::AnyBuffer& stack) {
  return stack.element_count() / stack.dimensions()[0];
}

inline std::byte* matrix(const ffi::AnyBuffer& stack, int64_t index) {
  const int64_t bytes = size_in_bytes(stack) / stack.dimensions()[0];
  return static_cast<std::byte*>(stack.untyped_data()) + index * bytes;
}

// Matrix `index` of a stack that holds `type` and is shaped like `like`. Its matrices are
// [row, column] or else [column, row]. An axis of one broadcasts.
inline RowTable row_table(const ffi::AnyBuffer& stack, Type type, const ffi::AnyBuffer& like,
                          int64_t index, bool rows_first, int64_t group_rows) {
  const Sizes shape = like.dimensions();
  const int64_t outer = shape[1] > 1 ? shape[2] : 0, inner = shape[2] > 1 ? 1 : 0;
  return {.buffer = static_cast<const std::byte*>(stack.untyped_data()),
          .type = type,
          .buffer_size = int64_t(like.element_count()),
          .first = index * matrix_size(like),
          .row_stride = rows_first ? outer : inner,
          .column_stride = rows_first ? inner : outer,
          .group_rows = group_rows};
}

// Which matrix of an operand a position in the batch reads.
inline int64_t matrix_index(int64_t position, Sizes batch, Sizes strides) {
  int64_t index = 0;
  for (size_t axis = batch.size(); axis-- > 0; position /= batch[axis]) {
    index += position % batch[axis] * strides[axis];
  }
  return index;
}

struct Call {
  ffi::AnyBuffer values;  // [matrix, ...], as `layout` says
  ffi::AnyBuffer tokens;  // [matrix, token, k]
  ffi::AnyBuffer output;  // [position in the batch, token, row]
  ffi::AnyBuffer packed;  // scratch, as [matrix, iteration, token, kIterationK]
  // The other operands, in the order in which they are passed. A call may lack any of them.
  std::vector<ffi::AnyBuffer> indices = {};       // [matrix, step, row]
  std::vector<ffi::AnyBuffer> groups = {};        // the scales, and then the zero points
  std::vector<ffi::AnyBuffer> token_scales = {};  // [matrix, token, group]
  std::vector<ffi::AnyBuffer> terms = {};         // [matrix, token or 1, row or 1]

  Layout layout;
  // It is also that of the zero points. Their buffers may have any type, and count only as bytes.
  Type weight_type;
  bool has_integer_sums;
  int64_t factor_count;
  int64_t group_size, group_rows;
  bool has_k_major_groups;  // whether they are [matrix, row, group], and not [matrix, group, row]
  Sizes batch;
  Sizes batch_strides;  // [weight, tokens and then each term, axis of the batch]

  int64_t batch_size() const { return output.dimensions()[0]; }
  int64_t token_count() const { return output.dimensions()[1]; }
  int64_t rows() const { return output.dimensions()[2]; }
  int64_t k() const { return tokens.dimensions()[2]; }
  int64_t token_matrices() const { return tokens.dimensions()[0]; }
  Variant variant() const { return {layout, weight_type, groups.size() == 2, type_of(packed)}; }

  // The kernel trusts its sizes, so a call that disagrees with its buffers must end here.
  void check() const {
    const char* message = "an operand of the CPU kernel is empty or has the wrong rank";
    require(values.dimensions().size() >= 3 && values.element_count() > 0, message);
    for (const auto& list : {{tokens, output}, indices, groups, token_scales, terms}) {
      for (const ffi::AnyBuffer& each : list) {
        require(each.dimensions().size() == 3 && each.element_count() > 0, message);
      }
    }
    const int64_t iterations = ceil_div(k(), kIterationK);
    require(has_fitting_weight() && tokens.dimensions()[1] == token_count() &&
                has_shape(packed, {token_matrices(), iterations, token_count(), kIterationK}),
            "the operands of the CPU kernel do not fit each other");
    require(has_fitting_types(), "the CPU kernel does not multiply these types");
    require(has_fitting_groups(), "the scales of the CPU kernel do not fit its weight");
    require(has_fitting_terms(), "the terms of the CPU kernel do not fit its output");
    require(has_fitting_batch(), "the batch of the CPU kernel does not fit its operands");
  }

  // As much of a product as packing one matrix of tokens needs.
  Product tokens_of(int64_t index) const {
    Product product{};
    product.token_type = type_of(tokens);
    product.token_count = token_count();
    product.k = k();
    product.tokens = matrix(tokens, index);
    product.packed_tokens = matrix(packed, index);
    return product;
  }

  Product product(int64_t position) const {
    const auto index = [&](int operand) { return matrix_index(position, batch, strides(operand)); };
    const auto group_table = [&](size_t i) {
      if (i >= groups.size()) return RowTable{};
      const Type type = i == 0 ? type_of(groups[0]) : weight_type;
      return row_table(groups[i], type, groups[0], index(0), has_k_major_groups, group_rows);
    };
    Product product = tokens_of(index(1));
    product.weight_type = weight_type;
    product.sum_type = has_integer_sums ? Type::kS32 : Type::kF32;
    product.output_type = type_of(output);
    product.rows = rows();
    product.group_size = groups.empty() ? k() : group_size;
    product.group_count = ceil_div(k(), product.group_size);
    if (!token_scales.empty()) {
      product.token_scales = reinterpret_cast<float*>(matrix(token_scales[0], index(1)));
    }
    const int64_t first_bit = index(0) * stored_values() * bits_of(weight_type);
    product.values = static_cast<const std::byte*>(values.untyped_data()) + first_bit / 8;
    product.run_stride = run_stride();
    product.first_value = first_bit % 8 != 0;
    if (layout == Layout::kSparse) {
      product.indices = reinterpret_cast<uint16_t*>(matrix(indices[0], index(0)));
    }
    product.scales = group_table(0);
    product.zero_points = group_table(1);
    product.output = matrix(output, position);
    product.term_count = terms.size();
    product.factor_count = factor_count;
    for (size_t i = 0; i < terms.size(); ++i) {
      product.terms[i] = row_table(terms[i], type_of(terms[i]), terms[i], index(2 + i), false, 1);
    }
    return product;
  }

  Sizes strides(int operand) const {
    return {batch_strides.begin() + operand * batch.size(), batch.size()};
  }

  // For a dense weight. The runs of a 4-bit one may each be filled up to a whole byte.
  int64_t run_stride() const {
    const int64_t length = layout == Layout::kKMajor ? k() : rows();
    const int64_t runs = values.dimensions()[0] * rows() * k() / length;
    const bool has_gaps = size_in_bytes(values) > bytes_of(weight_type, runs * length);
    return has_gaps && bits_of(weight_type) == 4 ? round_up(length, 2) : length;
  }

  // This counts those of one matrix, with any padding.
  int64_t stored_values() const {
    if (layout != Layout::kSparse) return run_stride() * (layout == Layout::kKMajor ? rows() : k());
    return rows() * round_up(k() / 2, values_per_block(weight_type));
  }

  bool has_fitting_weight() const {
    const int64_t matrices = values.dimensions()[0];
    if (size_in_bytes(values) != bytes_of(weight_type, matrices * stored_values())) return false;
    if (layout != Layout::kSparse) return true;
    const int64_t steps = 2 * stored_values() / rows() / kStepK;
    return k() % 4 == 0 && indices.size() == 1 && indices[0].element_type() == ffi::U16 &&
           has_shape(indices[0], {matrices, steps, rows()});
  }

  bool has_fitting_types() const {
    using enum Type;
    const Type given = type_of(tokens), wanted = type_of(packed);
    const bool converts =
        given == wanted || (wanted == kS16 && is_integer(given)) || wanted == kF32;
    const bool is_stored = type_of(output) == kS32 ? has_integer_sums && terms.empty()
                                                   : is_one_of(type_of(output), {kF32, kBF16});
    return is_one_of(given, {kF32, kBF16, kS8, kU8}) && converts && is_stored &&
           (!has_integer_sums || (is_integer(weight_type) && groups.empty()));
  }

  static bool holds_floats(const ffi::AnyBuffer& table) {
    using enum Type;
    return is_one_of(type_of(table), {kF32, kBF16, kF16, kE4M3, kE8M0});
  }

  bool has_fitting_groups() const {
    if (groups.empty()) return token_scales.empty();
    if (group_rows < 1 || group_size < 1 || (group_size % kStepK && group_size < k())) return false;
    int64_t outer = ceil_div(k(), group_size), inner = ceil_div(rows(), group_rows);
    for (const ffi::AnyBuffer& each : token_scales) {
      if (type_of(each) != Type::kF32 || !has_shape(each, {token_matrices(), token_count(), outer}))
        return false;
    }
    if (has_k_major_groups) std::swap(outer, inner);
    const bool has_zero_points =
        groups.size() == 2 && is_integer(weight_type) &&
        size_in_bytes(groups[1]) >= bytes_of(weight_type, groups[0].element_count());
    return has_shape(groups[0], {values.dimensions()[0], outer, inner}) &&
           holds_floats(groups[0]) && (groups.size() == 1 || has_zero_points);
  }

  bool has_fitting_terms() const {
    const auto fits = [&](const ffi::AnyBuffer& term) {
      const Sizes shape = term.dimensions();
      return holds_floats(term) && (shape[1] == 1 || shape[1] == token_count()) &&
             (shape[2] == 1 || shape[2] == rows());
    };
    return terms.size() <= kMaxTerms && size_t(factor_count) <= terms.size() &&
           std::all_of(terms.begin(), terms.end(), fits);
  }

  bool has_fitting_batch() const {
    if (batch_strides.size() != (2 + terms.size()) * batch.size()) return false;
    int64_t positions = 1;
    for (const int64_t extent : batch) {
      if (extent < 1 || extent > batch_size() / positions) return false;
      positions *= extent;
    }
    for (size_t operand = 0; operand < 2 + terms.size(); ++operand) {
      const auto& stack = operand == 0 ? values : operand == 1 ? tokens : terms[operand - 2];
      const int64_t matrices = stack.dimensions()[0];
      for (const int64_t stride : strides(operand)) {
        if (stride < 0 || stride > matrices) return false;
      }
      if (matrix_index(positions - 1, batch, strides(operand)) >= matrices) return false;
    }
    return positions == batch_size();
  }
};

}  // namespace jax_mma::cpu
