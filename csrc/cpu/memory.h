// Ways to read memory that the weight and its scales share.
#pragma once

#include "product.h"
#include "vectors.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

inline constexpr int kCacheLineBytes = 64;

// A strip of 4-bit values fills a cache line.
inline constexpr int kStripRows = 128;
inline constexpr int kStripVectors = kStripRows / kLanes;

// Addresses are summed as integers, because they may lie beyond the array. Unless this is inlined
// first, GCC drops the call as having no effect.
[[gnu::always_inline]] inline void prefetch_line(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

// Copies the values of a dense weight from position `first` on, so that they begin at a whole byte.
template <Type kType>
inline void copy_values(const Product& product, int64_t first, int64_t count,
                        std::byte* __restrict destination) {
  const int64_t bit = (product.first_value + first) * bits_of(kType);
  const std::byte* source = product.values + bit / 8;
  if (bit % 8 == 0) {
    std::copy_n(source, bytes_of(kType, count), destination);
    return;
  }
  for (int64_t i = 0; i < count / 2; ++i) destination[i] = source[i] >> 4 | source[i + 1] << 4;
  if (count % 2) destination[count / 2] = source[count / 2] >> 4;
}

// Reads 16 bytes from each of kLanes rows. Vector i of the result holds word i of every row.
// `prepare` sees the rows' bytes while they still lie together.
inline std::array<Words, 4> load_transposed(const std::byte* source, int64_t stride, auto prepare) {
  const auto rows = [&](int i) { return prepare(load_strided(source + i * stride, 4 * stride)); };
  const auto even = zip<4>(rows(0), rows(2)), odd = zip<4>(rows(1), rows(3));
  const auto low = zip<4>(even[0], odd[0]), high = zip<4>(even[1], odd[1]);
  return {low[0], low[1], high[0], high[1]};
}

inline std::array<Words, 4> load_transposed(const std::byte* source, int64_t stride) {
  return load_transposed(source, stride, [](Words words) { return words; });
}

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
