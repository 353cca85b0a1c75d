// Reads scales, zero points and terms as they are stored, for a strip of rows.
#pragma once

#include "memory.h"
#include "values.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

template <int kBits>
uint32_t element_at(const std::byte* buffer, uint64_t position) {
  if (kBits == 32) return load<uint32_t>(buffer + 4 * position);
  if (kBits == 16) return load<uint16_t>(buffer + 2 * position);
  if (kBits == 8) return load<uint8_t>(buffer + position);
  return load<uint8_t>(buffer + position / 2) >> position % 2 * 4;
}

template <int kBits>
Words consecutive_elements(const std::byte* buffer, uint64_t position) {
  const std::byte* source = buffer + position * kBits / 8;
  if (kBits == 32) return load<Words>(source);
  if (kBits == 16) return load_widened(reinterpret_cast<const uint16_t*>(source));
  const Words bytes = load_widened(reinterpret_cast<const uint8_t*>(source));
  const Words nibbles = uint32_t(position % 2) + kLaneNumbers;
  return kBits == 8 ? bytes : look_up(bytes, nibbles / 2) >> nibbles % 2 * 4;
}

// Gives `use` each vector's number and elements. Those lie in the lowest bits of their lanes, with
// anything above them. The caller will next want the column that is `columns_ahead` further on.
template <int kBits>
[[gnu::flatten]] void read_rows(const RowTable table, Range rows, int64_t column, int columns_ahead,
                                auto use) {
  const int64_t in_first_row = table.first + column * table.column_stride;
  const auto position = [&](int64_t row) -> uint64_t {
    return in_first_row + row * table.row_stride;
  };
  const auto element_of = [&](int64_t row) {
    return element_at<kBits>(table.buffer, position(row / table.group_rows));
  };
  const auto for_each_vector = [&](auto elements) {
    for (int vector = 0; vector * kLanes < rows.size(); ++vector) {
      use(vector, elements(rows.begin + vector * kLanes));
    }
  };
  if (table.row_stride == 0) {
    const Words elements = Words{} + element_at<kBits>(table.buffer, in_first_row);
    return for_each_vector([&](int64_t) { return elements; });
  }
  if (table.group_rows % kLanes == 0) {
    return for_each_vector([&](int64_t row) { return Words{} + element_of(row); });
  }
  // The wide loads read up to 16 bytes, which are 32 elements at most, from the last row on.
  const bool loads_wide =
      table.group_rows == 1 && int64_t(position(rows.end + kLanes - 1)) + 32 <= table.buffer_size;
  if (loads_wide && table.row_stride == 1) {
    return for_each_vector([&](int64_t row) {
      prefetch_line(table.buffer,
                    (position(row) + columns_ahead * table.column_stride) * kBits / 8);
      return consecutive_elements<kBits>(table.buffer, position(row));
    });
  }
  if (loads_wide && table.row_stride * kBits % 8 == 0) {
    return for_each_vector([&](int64_t row) {
      const uint64_t bit = position(row) * kBits;
      const Words words = load_transposed(table.buffer + bit / 8, table.row_stride * kBits / 8)[0];
      return words >> uint32_t(bit % 8);
    });
  }
  for_each_vector([&](int64_t row) {
    return for_each_lane([&](int lane) { return element_of(std::min(row + lane, rows.end - 1)); });
  });
}

[[gnu::noinline]] inline void load_codes(const RowTable& table, Range rows, int64_t column,
                                         int columns_ahead, Words* codes) {
  const auto keep = [&](int vector, Words elements) { codes[vector] = elements; };
  if (bits_of(table.type) == 4) return read_rows<4>(table, rows, column, columns_ahead, keep);
  read_rows<8>(table, rows, column, columns_ahead, keep);
}

template <Type kType>
Floats widened(Words elements) {
  if (kType == Type::kBF16) return Floats(elements << 16);
  if (kType == Type::kF16) return widen_f16(elements).even;
  if (kType == Type::kE4M3) return widen_fp8<Type::kE4M3>(elements << 8).even;
  if (kType == Type::kF32) return Floats(elements);
  // The largest exponent of e8m0 stands for NaN.
  const Words exponents = elements & 0xff;
  return Floats(exponents << 23 | (exponents + 1) >> 8 << 22);
}

[[gnu::noinline]] inline void load_floats(const RowTable& table, Range rows, int64_t column,
                                          int columns_ahead, Floats* floats) {
  const auto read = [&]<Type kType>() {
    read_rows<bits_of(kType)>(table, rows, column, columns_ahead, [&](int vector, Words elements) {
      floats[vector] = widened<kType>(elements);
    });
  };
  switch (table.type) {
    case Type::kBF16: return read.operator()<Type::kBF16>();
    case Type::kF16: return read.operator()<Type::kF16>();
    case Type::kE4M3: return read.operator()<Type::kE4M3>();
    case Type::kE8M0: return read.operator()<Type::kE8M0>();
    default: return read.operator()<Type::kF32>();
  }
}

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
