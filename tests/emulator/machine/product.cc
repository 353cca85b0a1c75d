// Doubles hold every product of two inputs exactly. All inner loops run along n, and vectorise.
#include "product.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "numbers.h"

namespace jax_mma::emulator {
namespace {

constexpr int kFloatFractionBits = 23;
constexpr int kFp8SumFractionBits = 13;

// Rounds toward zero.
double keep_fraction_bits(double value, int bits) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(value) & ~uint64_t{0} << (52 - bits));
}

// Calls `visit(column, term)` for every product that belongs in one row of the result.
template <class Visit>
void for_each_term(const Product& product, uint32_t row, Visit visit) {
  const size_t n = product.n;
  for (uint32_t i = 0; i < product.depth; ++i) {
    const double a = product.a[row][i];
    const double* b = &product.b[product.k[row][i] * n];
    for (size_t column = 0; column < n; ++column) visit(column, a * b[column]);
  }
}

void add_wide(const Product& product, uint32_t row, double* sums) {
  for_each_term(product, row, [&](size_t column, double term) { sums[column] += term; });
}

void accumulate_integers(const Product& product, uint32_t row, uint32_t* d) {
  double sums[Product::kMaxN];
  std::fill_n(sums, product.n, 0);
  add_wide(product, row, sums);
  for (size_t column = 0, n = product.n; column < n; ++column) {
    d[column] += static_cast<int32_t>(sums[column]);  // wraps
  }
}

// Hopper aligns the old sum and all products to the largest of them, and cuts each one short.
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

void accumulate_floats(const Product& product, uint32_t row, uint32_t* d) {
  const bool fp8 = is_fp8(product.type);
  const size_t n = product.n;
  double sums[Product::kMaxN];
  for (size_t column = 0; column < n; ++column) sums[column] = std::bit_cast<float>(d[column]);
  (fp8 ? add_aligned : add_wide)(product, row, sums);
  const int bits = fp8 ? kFp8SumFractionBits : kFloatFractionBits;
  for (size_t column = 0; column < n; ++column) {
    d[column] = std::bit_cast<uint32_t>(static_cast<float>(keep_fraction_bits(sums[column], bits)));
  }
}

}  // namespace

void Product::accumulate(uint32_t* d) const {
  for (uint32_t row = 0; row < m; ++row) {
    (is_integer(type) ? accumulate_integers : accumulate_floats)(*this, row, d + row * n);
  }
}

}  // namespace jax_mma::emulator
