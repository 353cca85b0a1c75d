// A task's running sums, and the epilogue that turns them into the output.
#pragma once

#include "row_table.h"
#include "tile.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

class Totals {
 public:
  Totals(const Product& product, const Task& task) : product_(product), task_(task) {}

  void clear() {
    const int64_t vectors = round_up(task_.rows.size(), kTileRows) / kLanes;
    std::fill_n(totals_, vectors * task_.tokens.size(), Words{});
  }

  // They lie as [tile of rows, token, vector]. In the result itself tokens are often a power of two
  // apart, and would evict each other from the cache.
  Words* at(int64_t token, int64_t row) {
    const uint64_t vector = uint64_t(row - task_.rows.begin) / kLanes;
    const int64_t tile = vector / kTileVectors;
    return totals_ + (tile * task_.tokens.size() + token - task_.tokens.begin) * kTileVectors +
           vector % kTileVectors;
  }

  // Applies the terms, writes the output, and returns whether every scaled sum is finite. With
  // headroom, it replaces only the outputs that are not finite.
  [[gnu::noinline]] bool write(bool with_headroom) {
    Floats terms[kMaxTerms][kStripVectors], zeros_if_finite = {};
    for (const Range strip : Pieces{task_.rows, kStripRows}) {
      for (int64_t token = task_.tokens.begin; token < task_.tokens.end; ++token) {
        for (int i = 0; i < product_.term_count; ++i) {
          const RowTable& term = product_.terms[i];
          const bool is_loaded = token > task_.tokens.begin && term.column_stride == 0;
          if (!is_loaded) load_floats(term, strip, token, 1, terms[i]);
        }
        zeros_if_finite += write_strip(token, strip, terms, with_headroom);
      }
    }
    float zero_if_finite = 0;
    for (int lane = 0; lane < kLanes; ++lane) zero_if_finite += zeros_if_finite[lane];
    return zero_if_finite == 0;
  }

 private:
  // Each operation has a loop of its own, so that no loop has a choice to make. The result is zero
  // in the lanes whose scaled sums are all finite.
  Floats write_strip(int64_t token, Range strip, const Floats (*terms)[kStripVectors],
                     bool with_headroom) {
    Floats sums[kStripVectors], zeros_if_finite = {};
    const int vectors = ceil_div(strip.size(), kLanes);
    const auto for_each = [&](auto body) {
      for (int vector = 0; vector < vectors; ++vector) body(vector, sums[vector]);
    };
    const Words* totals = at(token, strip.begin);
    const int64_t tile_stride = task_.tokens.size() * kTileVectors;
    for_each([&](unsigned i, Floats& sum) {
      sum = Floats(totals[i / kTileVectors * tile_stride + i % kTileVectors]);
    });
    if (product_.output_type == Type::kS32) {
      store(token, strip, 0, [&](int i) { return Words(sums[i]); });
      return zeros_if_finite;
    }

    const float headroom = with_headroom ? kHeadroom : 1;
    if (product_.sum_type == Type::kS32) {
      for_each([&](int, Floats& sum) { sum = to_floats(Integers(sum)) * (1 / headroom); });
    }
    int term = 0;
    for (; term < product_.factor_count; ++term) {
      for_each([&](int i, Floats& sum) { sum *= terms[term][i]; });
    }
    const float last_factor = unit_of(product_.weight_type) * headroom;
    for_each([&](int, Floats& sum) {
      zeros_if_finite = Floats(Words(zeros_if_finite) | Words(sum * 0));
      sum *= last_factor;
    });
    for (; term < product_.term_count; ++term) {
      for_each([&](int i, Floats& sum) { sum += terms[term][i]; });
    }
    if (product_.output_type == Type::kBF16) {
      store(token, strip, with_headroom ? 0x7f80 : 0, [&](int i) { return to_bf16(sums[i]); });
    } else {
      store(token, strip, with_headroom ? 0x7f800000 : 0, [&](int i) { return Words(sums[i]); });
    }
    return zeros_if_finite;
  }

  // It replaces only those elements that have all of `required_bits`.
  void store(int64_t token, Range strip, uint32_t required_bits, auto vector_number) const {
    using Element = std::remove_cvref_t<decltype(vector_number(0)[0])>;
    auto* output =
        reinterpret_cast<Element*>(product_.output) + token * product_.rows + strip.begin;
    for (int i = 0, left = strip.size(); left > 0; ++i, left -= kLanes, output += kLanes) {
      const auto vector = vector_number(i);
      if (left >= kLanes && required_bits == 0) [[likely]] {
        std::memcpy(output, &vector, sizeof vector);
        continue;
      }
      for (int lane = 0; lane < std::min(kLanes, left); ++lane) {
        if (required_bits == 0 || (~output[lane] & required_bits) == 0) output[lane] = vector[lane];
      }
    }
  }

  const Product& product_;
  const Task task_;
  Words totals_[kMaxTaskOutputs / kLanes];
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
