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
    const float headroom = with_headroom ? kHeadroom : 1;
    const float last_factor = unit_of(product_.weight_type) * headroom;
    Floats terms[kMaxTerms][kStripVectors], zeros_if_finite = {};
    for (const Range strip : Pieces{task_.rows, kStripRows}) {
      for (int64_t token = task_.tokens.begin; token < task_.tokens.end; ++token) {
        for (int i = 0; i < product_.term_count; ++i) {
          const RowTable& term = product_.terms[i];
          const bool is_loaded = token > task_.tokens.begin && term.column_stride == 0;
          if (!is_loaded) load_floats(term, strip, token, 1, terms[i]);
        }
        for (int vector = 0; vector * kLanes < strip.size(); ++vector) {
          const Range rows{strip.begin + vector * kLanes, strip.end};
          const Words total = *at(token, rows.begin);
          if (product_.output_type == Type::kS32) {
            store(total, token, rows, 0);
            continue;
          }
          Floats sum = Floats(total);
          if (product_.sum_type == Type::kS32) sum = to_floats(Integers(total)) * (1 / headroom);
          int i = 0;
          for (; i < product_.factor_count; ++i) sum *= terms[i][vector];
          zeros_if_finite += sum * 0;
          sum *= last_factor;
          for (; i < product_.term_count; ++i) sum += terms[i][vector];
          if (product_.output_type == Type::kBF16) {
            store(to_bf16(sum), token, rows, with_headroom ? 0x7f80 : 0);
          } else {
            store(Words(sum), token, rows, with_headroom ? 0x7f800000 : 0);
          }
        }
      }
    }
    float zero_if_finite = 0;
    for (int lane = 0; lane < kLanes; ++lane) zero_if_finite += zeros_if_finite[lane];
    return zero_if_finite == 0;
  }

 private:
  // It replaces only those elements that have all of `required_bits`.
  void store(auto vector, int64_t token, Range rows, uint32_t required_bits) const {
    using Element = std::remove_reference_t<decltype(vector[0])>;
    auto* output = reinterpret_cast<Element*>(product_.output) + token * product_.rows + rows.begin;
    if (rows.size() >= kLanes && required_bits == 0) [[likely]] {
      std::memcpy(output, &vector, sizeof vector);
      return;
    }
    for (int lane = 0; lane < std::min<int64_t>(kLanes, rows.size()); ++lane) {
      if (required_bits == 0 || (~output[lane] & required_bits) == 0) output[lane] = vector[lane];
    }
  }

  const Product& product_;
  const Task task_;
  Words totals_[kMaxTaskOutputs / kLanes];
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
