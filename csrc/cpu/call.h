// The buffers and attributes of one custom call, checked, and cut into products.
#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>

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

// Matrix `index` of a stack.
template <class Element>
Element* matrix(const ffi::AnyBuffer& stack, int64_t index) {
  auto* bytes = static_cast<std::byte*>(stack.untyped_data());
  // XLA packs 4-bit values, but in older headers size_bytes() counts a byte for each.
  const int64_t size =
      stack.element_type() == ffi::S4 ? stack.element_count() / 2 : stack.size_bytes();
  return reinterpret_cast<Element*>(bytes + index * (size / stack.dimensions()[0]));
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
  ffi::AnyBuffer values;                 // [matrix, block, row, value]
  ffi::AnyBuffer indices;                // [matrix, k / 16, row]
  ffi::AnyBuffer tokens;                 // [matrix, token, k]
  std::optional<ffi::AnyBuffer> scales;  // [matrix, group, row]
  ffi::AnyBuffer output;                 // [position in the batch, token, row]
  Sizes batch, weight_strides, token_strides;

  int64_t batch_size() const { return output.dimensions()[0]; }
  int64_t token_count() const { return output.dimensions()[1]; }
  int64_t rows() const { return output.dimensions()[2]; }
  int64_t k() const { return tokens.dimensions()[2]; }

  Types types() const {
    const Type stored = type_of(output);
    return {type_of(values), type_of(tokens), stored == Type::kBF16 ? Type::kF32 : stored};
  }

  // The kernel trusts its sizes, so a call that disagrees with its buffers must end here.
  void check() const {
    for (const ffi::AnyBuffer& each : {indices, tokens, output, scales.value_or(output)}) {
      require(each.dimensions().size() == 3 && each.element_count() > 0,
              "an operand of the CPU kernel is empty or has the wrong rank");
    }
    const int64_t weights = indices.dimensions()[0];
    const int64_t block_k = 2 * values_per_block(type_of(values));
    const int64_t stored_k = block_k * blocks_stored_together(type_of(values));
    const int64_t padded_k = round_up(k(), stored_k);
    require(has_shape(values, {weights, padded_k / stored_k, rows(), stored_k / 2}) &&
                has_shape(indices, {weights, padded_k / kIndexWordK, rows()}) &&
                indices.element_type() == ffi::U16 && tokens.dimensions()[1] == token_count(),
            "the operands of the CPU kernel do not fit each other");
    if (scales) {
      const int64_t groups = scales->dimensions()[1];
      require(has_shape(*scales, {weights, groups, rows()}) && k() % (groups * block_k) == 0 &&
                  type_of(*scales) == Type::kF32 && types().accumulator == Type::kF32,
              "the scales of the CPU kernel do not fit its weight");
    }
    check_batch(weight_strides, weights);
    check_batch(token_strides, tokens.dimensions()[0]);
  }

  void check_batch(Sizes strides, int64_t matrices) const {
    const char* message = "the batch of the CPU kernel does not fit its operands";
    require(strides.size() == batch.size(), message);
    int64_t positions = 1;
    for (size_t axis = 0; axis < batch.size(); ++axis) {
      require(0 < batch[axis] && batch[axis] <= batch_size() / positions, message);
      require(0 <= strides[axis] && strides[axis] <= matrices, message);
      positions *= batch[axis];
    }
    require(positions == batch_size() && matrix_index(positions - 1, batch, strides) < matrices,
            message);
  }

  Product product(int64_t position) const {
    const int64_t weight = matrix_index(position, batch, weight_strides);
    return {.values = matrix<std::byte>(values, weight),
            .indices = matrix<uint16_t>(indices, weight),
            .scales = scales ? matrix<float>(*scales, weight) : nullptr,
            .tokens = matrix<std::byte>(tokens, matrix_index(position, batch, token_strides)),
            .output = matrix<std::byte>(output, position),
            .rows = rows(),
            .k = k(),
            .group_size = scales ? k() / scales->dimensions()[1] : k(),
            .output_type = type_of(output)};
  }
};

}  // namespace jax_mma::cpu
