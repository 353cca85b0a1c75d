// The scales and zero points of one group along K, for a strip of rows.
#pragma once

#include "row_table.h"
#include "tile.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

// Whether Values of this type subtract zero points.
template <Type kWeight>
inline constexpr bool kTakesZeroPoints = kWeight == Type::kU8 || kWeight == Type::kS4;

inline void load_scales(const Product& product, const auto& span, int segment, Range strip,
                        Floats* scales) {
  if (!product.scales.buffer) {
    std::fill_n(scales, kStripVectors, Floats{} + 1);
    return;
  }
  load_floats(product.scales, strip, span.groups[segment], span.segments, scales);
}

// They are spread as Values subtracts them.
template <Type kWeight>
void load_zero_points(const Product& product, const auto& span, int segment, Range strip,
                      Words* zero_points) {
  const Words book = code_book(product.weight_type);
  if (!product.zero_points.buffer) {
    std::fill_n(zero_points, kStripVectors, spread_zero_points<kWeight>(Words{}, book));
    return;
  }
  load_codes(product.zero_points, strip, span.groups[segment], span.segments, zero_points);
  for (int vector = 0; vector * kLanes < strip.size(); ++vector) {
    zero_points[vector] = spread_zero_points<kWeight>(zero_points[vector], book);
  }
}

// Adds a single token's sums over one segment to its totals.
template <class Accumulator>
[[gnu::noinline]] void add_segment(const Product& product, const auto& span, int segment,
                                   Range strip, const Accumulator* sums, Words* __restrict totals) {
  Floats scales[kStripVectors];
  load_scales(product, span, segment, strip, scales);
  for (int vector = 0; vector * kLanes < strip.size(); ++vector) {
    accumulate(totals[vector], sums[vector], scales[vector], product, 0, span.groups[segment]);
  }
}

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
