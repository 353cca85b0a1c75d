// Doubles hold every product of two inputs exactly, f64 aside. Inner loops run along n, and
// vectorise.
#include "product.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <numeric>

#include "numbers.h"

namespace jax_mma::emulator {
namespace {

constexpr int kDoubleFractionBits = 52;
constexpr int kFloatFractionBits = 23;
constexpr int kFp8SumFractionBits = 13;

// Rounds toward zero.
double keep_fraction_bits(double value, int bits) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(value) &
                               ~uint64_t{0} << (kDoubleFractionBits - bits));
}

// Calls `visit(column, term)` for every product that belongs in one row of the result.
template <class Visit>
void for_each_term(const Product& product, uint32_t row, Visit visit) {
  const size_t n = product.n;
  for (uint32_t i = row * product.depth; i < (row + 1) * product.depth; ++i) {
    const double a = product.a[i];
    const double* b = &product.b[product.k[i] * n];
    for (size_t column = 0; column < n; ++column) visit(column, a * b[column]);
  }
}

void add_wide(const Product& product, uint32_t row, double* sums) {
  for_each_term(product, row, [&](size_t column, double term) { sums[column] += term; });
}

// Aligns the old sum and all products to the largest of them, and cuts each one short.
void add_aligned(const Product& product, uint32_t row, double* sums) {
  // These bounds lie beyond every finite term, and keep zero and infinity out of the scale.
  constexpr double kTiny = 0x1p-200, kHuge = 0x1p200;
  double largest[Product::kMaxN], scale[Product::kMaxN];
  const size_t n = product.n;
  for (size_t column = 0; column < n; ++column) {
    largest[column] = std::max(kTiny, std::abs(sums[column]));
  }
  for_each_term(product, row, [&](size_t column, double term) {
    largest[column] = std::max(largest[column], std::abs(term));
  });
  for (size_t column = 0; column < n; ++column) {
    scale[column] =
        (1 << kFp8SumFractionBits) / keep_fraction_bits(std::min(kHuge, largest[column]), 0);
    sums[column] = std::trunc(sums[column] * scale[column]);
  }
  for_each_term(product, row, [&](size_t column, double term) {
    sums[column] += std::trunc(term * scale[column]);
  });
  for (size_t column = 0; column < n; ++column) sums[column] /= scale[column];
}

}  // namespace

Product& Product::scratch() {
  thread_local const auto product = std::make_unique<Product>();
  return *product;
}

void Product::face_densely(uint32_t block_rows) {
  for (uint32_t row = 0; row < m; ++row) {
    std::iota(&k[row * depth], &k[row * depth] + depth, row / block_rows * depth);
  }
}

void Product::face_sparsely(uint32_t row, uint32_t group, uint32_t nibble) {
  uint8_t* faced = &k[row * depth];
  const uint32_t first = nibble % 4, second = nibble / 4;
  if (a_type == Type::tf32) {
    // The two indices name the 16-bit halves of one element out of two.
    faced[group] = 2 * group + first / 2;
  } else {
    faced[2 * group] = 4 * group + first;
    faced[2 * group + 1] = 4 * group + second;
  }
}

void Product::accumulate() {
  const bool narrow = arithmetic == Arithmetic::narrow;
  const bool toward_zero = arithmetic == Arithmetic::toward_zero && d_type == Type::f32;
  const int bits = narrow        ? kFp8SumFractionBits
                   : toward_zero ? kFloatFractionBits
                                 : kDoubleFractionBits;
  for (uint32_t row = 0; row < m; ++row) {
    // A copy, which the compiler knows not to overlap B.
    alignas(64) double sums[kMaxN];
    std::copy_n(&d[row * n], n, sums);
    (narrow ? add_aligned : add_wide)(*this, row, sums);
    std::transform(sums, sums + n, &d[row * n],
                   [&](double sum) { return keep_fraction_bits(sum, bits); });
  }
}

}  // namespace jax_mma::emulator
