// The buffers and attributes of one custom call, checked, and cut into problems.
#pragma once

#include <algorithm>
#include <array>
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

using Buffers = std::vector<ffi::AnyBuffer>;

struct Weight {
  ffi::AnyBuffer values;  // [matrix, ...], as the call's `layout` says
  Buffers indices;        // [matrix, step, row], if it is 2:4
  Buffers groups;         // the scales, and then the zero points, as far as it has them
  uint32_t scale_terms;   // as in Product
};

struct Call {
  ffi::AnyBuffer tokens;  // [matrix, token, k]
  ffi::AnyBuffer output;  // [position in the batch, token, row]
  ffi::AnyBuffer packed;  // scratch, as [matrix, iteration, token, kIterationK]
  // The other operands, in the order in which they are passed.
  std::vector<Weight> weights = {};  // A gate has two, in one format.
  Buffers token_scales = {};         // [matrix, token, group], if they have any
  Buffers terms = {};                // [matrix, token or 1, row or 1]
  // A ragged product has the sizes of all groups, and the numbers of those at hand. These are its
  // batch, and they share one matrix of tokens and one of the output.
  Buffers ragged = {};
  std::vector<Step> steps;

  Layout layout;
  // It is also that of the zero points. Their buffers may have any type, and count only as bytes.
  Type weight_type;
  bool has_integer_sums;
  int64_t group_size, group_rows;
  bool has_k_major_groups;  // whether they are [matrix, row, group], and not [matrix, group, row]
  Sizes batch;
  Sizes batch_strides;  // [weight, tokens and then each term, axis of the batch]

  int64_t batch_size() const {
    return ragged.empty() ? output.dimensions()[0] : ragged[1].element_count();
  }
  int64_t weight_matrices() const { return weights[0].values.dimensions()[0]; }
  int64_t token_count() const { return output.dimensions()[1]; }
  int64_t rows() const { return output.dimensions()[2]; }
  int64_t k() const { return tokens.dimensions()[2]; }
  int64_t token_matrices() const { return tokens.dimensions()[0]; }
  Variant variant() const {
    return {layout, weight_type, weights[0].groups.size() == 2, type_of(packed)};
  }

  // The kernel trusts its sizes, so a call that disagrees with its buffers must end here.
  void check() const {
    const auto check_stacks = [](const auto& stacks, size_t max_rank = 3) {
      for (const ffi::AnyBuffer& each : stacks) {
        const size_t rank = each.dimensions().size();
        require(rank >= 3 && rank <= max_rank && each.element_count() > 0,
                "an operand of the CPU kernel is empty or has the wrong rank");
      }
    };
    check_stacks(std::array{tokens, output});
    check_stacks(token_scales);
    check_stacks(terms);
    for (const Weight& weight : weights) {
      check_stacks(std::array{weight.values}, SIZE_MAX);
      check_stacks(weight.indices);
      check_stacks(weight.groups);
    }
    const char* misfit = "the operands of the CPU kernel do not fit each other";
    const int64_t iterations = ceil_div(k(), kIterationK);
    require(!weights.empty() && weights.size() <= kMaxProducts &&
                tokens.dimensions()[1] == token_count() &&
                has_shape(packed, {token_matrices(), iterations, token_count(), kIterationK}),
            misfit);
    for (const Weight& weight : weights) {
      require(has_fitting_values(weight), misfit);
      require(has_fitting_groups(weight.groups),
              "the scales of the CPU kernel do not fit its weight");
    }
    require(has_fitting_types(), "the CPU kernel does not multiply these types");
    require(has_fitting_terms(), "the terms of the CPU kernel do not fit its output");
    require(has_fitting_steps(), "the steps of the CPU kernel do not fit its operands");
    require(has_fitting_ragged(), "the groups of the CPU kernel do not fit its operands");
    require(has_fitting_batch(), "the batch of the CPU kernel does not fit its operands");
  }

  // As much of a product as packing needs, for a range of the tokens of one matrix.
  Product tokens_of(int64_t index, Range range) const {
    Product product{};
    product.token_type = type_of(tokens);
    product.token_count = range.size();
    product.k = k();
    product.tokens = matrix(tokens, index) + bytes_of(type_of(tokens), range.begin * k());
    product.packed_tokens =
        matrix(packed, index) + bytes_of(type_of(packed), range.begin * round_up(k(), kIterationK));
    return product;
  }

  std::byte* output_at(int64_t position, int64_t token) const {
    return matrix(output, ragged.empty() ? position : 0) +
           bytes_of(type_of(output), token * rows());
  }

  // Its tokens are numbered from the start of the range.
  Problem problem(int64_t position, Range range) const {
    Problem problem{};
    for (const Weight& weight : weights) {
      problem.products[problem.product_count++] = product(weight, position, range);
    }
    for (const ffi::AnyBuffer& each : terms) {
      const int64_t index = matrix_index(position, batch, strides(2 + problem.term_count));
      RowTable& term = problem.terms[problem.term_count++];
      term = row_table(each, type_of(each), each, index, false, 1);
      term.first += range.begin * term.column_stride;
    }
    problem.steps = steps.data();
    problem.step_count = steps.size();
    problem.output_type = type_of(output);
    problem.output = output_at(position, range.begin);
    return problem;
  }

  Product product(const Weight& weight, int64_t position, Range range) const {
    const auto& [values, indices, groups, scale_terms] = weight;
    const int64_t index = matrix_index(position, batch, strides(0));
    const int64_t token_index = matrix_index(position, batch, strides(1));
    Product product = tokens_of(token_index, range);
    product.weight_type = weight_type;
    product.sum_type = has_integer_sums ? Type::kS32 : Type::kF32;
    product.rows = rows();
    product.group_size = groups.empty() ? k() : group_size;
    product.group_count = ceil_div(k(), product.group_size);
    if (!token_scales.empty()) {
      product.token_scales = reinterpret_cast<float*>(matrix(token_scales[0], token_index)) +
                             range.begin * product.group_count;
    }
    const int64_t first_bit = index * stored_values() * bits_of(weight_type);
    product.values = static_cast<const std::byte*>(values.untyped_data()) + first_bit / 8;
    product.run_stride = run_stride();
    product.first_value = first_bit % 8 != 0;
    if (layout == Layout::kSparse) {
      product.indices = reinterpret_cast<uint16_t*>(matrix(indices[0], index));
    }
    const auto group_table = [&](size_t i) {
      if (i >= weight.groups.size()) return RowTable{};
      const ffi::AnyBuffer& scales = weight.groups[0];
      const Type type = i == 0 ? type_of(scales) : weight_type;
      return row_table(weight.groups[i], type, scales, index, has_k_major_groups, group_rows);
    };
    product.scales = group_table(0);
    product.zero_points = group_table(1);
    product.scale_terms = scale_terms;
    return product;
  }

  Sizes strides(int operand) const {
    return {batch_strides.begin() + operand * batch.size(), batch.size()};
  }

  // For a dense weight. The runs of a 4-bit one may each be filled up to a whole byte.
  int64_t run_stride() const {
    const int64_t length = layout == Layout::kKMajor ? k() : rows();
    const int64_t runs = weight_matrices() * rows() * k() / length;
    const bool has_gaps = size_in_bytes(weights[0].values) > bytes_of(weight_type, runs * length);
    return has_gaps && bits_of(weight_type) == 4 ? round_up(length, 2) : length;
  }

  // This counts those of one matrix, with any padding.
  int64_t stored_values() const {
    if (layout != Layout::kSparse) return run_stride() * (layout == Layout::kKMajor ? rows() : k());
    return rows() * round_up(k() / 2, values_per_block(weight_type));
  }

  bool has_fitting_values(const Weight& weight) const {
    const auto& [values, indices, groups, scale_terms] = weight;
    const int64_t matrices = weight_matrices();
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
    const bool is_stored = type_of(output) == kS32
                               ? has_integer_sums && terms.empty() && steps.size() == 1
                               : is_one_of(type_of(output), {kF32, kBF16});
    return is_one_of(given, {kF32, kBF16, kS8, kU8}) && converts && is_stored &&
           (!has_integer_sums || (is_integer(weight_type) && weights[0].groups.empty()));
  }

  static bool holds_floats(const ffi::AnyBuffer& table) {
    using enum Type;
    return is_one_of(type_of(table), {kF32, kBF16, kF16, kE4M3, kE8M0});
  }

  bool has_fitting_groups(const Buffers& groups) const {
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
    return has_shape(groups[0], {weight_matrices(), outer, inner}) && holds_floats(groups[0]) &&
           (groups.size() == 1 || has_zero_points);
  }

  bool has_fitting_terms() const {
    const auto fits = [&](const ffi::AnyBuffer& term) {
      const Sizes shape = term.dimensions();
      return holds_floats(term) && (shape[1] == 1 || shape[1] == token_count()) &&
             (shape[2] == 1 || shape[2] == rows());
    };
    const auto has_its_scales = [&](const Weight& weight) {
      return weight.scale_terms >> terms.size() == 0;
    };
    return terms.size() <= kMaxTerms && std::ranges::all_of(terms, fits) &&
           std::ranges::all_of(weights, has_its_scales);
  }

  bool has_fitting_steps() const {
    for (size_t place = 0; place < steps.size(); ++place) {
      using enum Operation;
      const auto& [operation, arguments, number] = steps[place];
      const size_t readable = operation <= kConstant ? 1 : place;
      if (uint32_t(operation) >= uint32_t(kCount)) return false;
      if (operation == kSum && size_t(number) >= weights.size()) return false;
      if (operation == kTerm && size_t(number) >= terms.size()) return false;
      for (const int32_t argument : arguments) {
        if (size_t(argument) >= readable) return false;
      }
    }
    return !steps.empty() && steps.size() <= kMaxSteps;
  }

  bool has_fitting_ragged() const {
    const auto is_list = [](const ffi::AnyBuffer& each) {
      return each.element_type() == ffi::S32 && each.element_count() > 0;
    };
    return ragged.empty() || (ragged.size() == 2 && std::ranges::all_of(ragged, is_list) &&
                              token_matrices() == 1 && output.dimensions()[0] == 1);
  }

  bool has_fitting_batch() const {
    if (batch_strides.size() != (2 + terms.size()) * batch.size()) return false;
    int64_t positions = 1;
    for (const int64_t extent : batch) {
      if (extent < 1 || extent > batch_size() / positions) return false;
      positions *= extent;
    }
    for (size_t operand = 0; operand < 2 + terms.size(); ++operand) {
      const int64_t matrices = operand == 0   ? weight_matrices()
                               : operand == 1 ? token_matrices()
                                              : terms[operand - 2].dimensions()[0];
      for (const int64_t stride : strides(operand)) {
        if (stride < 0 || stride > matrices) return false;
      }
      if (matrix_index(positions - 1, batch, strides(operand)) >= matrices) return false;
    }
    return positions == batch_size();
  }
};

}  // namespace jax_mma::cpu
