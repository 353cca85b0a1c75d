// Turns a task's totals into the output, by interpreting the steps. Each step is a loop over one
// token's strip of rows, so that choosing the operation costs little.
#pragma once

#include <bit>

#include "functions.h"
#include "row_table.h"
#include "totals.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

class Epilogue {
 public:
  // There are totals for each of the problem's products.
  Epilogue(const Problem& problem, const Totals* totals) : problem_(problem), totals_(totals) {}

  // Returns whether every scaled sum is finite. Those that are not come from `with_headroom`, if
  // that is given.
  [[gnu::noinline]] bool write(Range tokens, Range strip, const Totals* with_headroom = nullptr) {
    strip_ = strip;
    vectors_ = ceil_div(strip.size(), kLanes);
    with_headroom_ = with_headroom;
    finite_lanes_ = ~Integers{};
    for (token_ = tokens.begin; token_ < tokens.end; ++token_) {
      prefetch_output(std::min(token_ + kPrefetchTokens, tokens.end - 1));
      load_terms(token_ == tokens.begin);
      for (int i = 0; i < problem_.step_count; ++i) run(problem_.steps[i], i);
      store(values_[problem_.step_count - 1]);
    }
    int32_t all_finite = ~0;
    for (int lane = 0; lane < kLanes; ++lane) all_finite &= finite_lanes_[lane];
    return all_finite;
  }

 private:
  using Strip = Floats[kStripVectors];

  // A store that misses the cache holds up all later ones, even those to the stack.
  static constexpr int kPrefetchTokens = 4;

  [[gnu::always_inline]] void prefetch_output(int64_t token) const {
    const int64_t element_bytes = bits_of(problem_.output_type) / 8;
    const int64_t first = (token * problem_.products[0].rows + strip_.begin) * element_bytes;
    for (int64_t byte = 0; byte < strip_.size() * element_bytes + kCacheLineBytes;
         byte += kCacheLineBytes) {
      prefetch_line(problem_.output, first + byte);
    }
  }

  void for_each_vector(auto body) const {
    for (unsigned i = 0, count = vectors_; i < count; ++i) body(i);
  }

  void load_terms(bool is_first_token) {
    for (int i = 0; i < problem_.term_count; ++i) {
      const RowTable& term = problem_.terms[i];
      if (is_first_token || term.column_stride != 0)
        load_floats(term, strip_, token_, 1, terms_[i]);
    }
  }

  void load_scaled(const Product& product, const Totals& totals, float headroom, Floats* sums) {
    const Words* first = totals.at(token_, strip_.begin);
    const int64_t stride = totals.tile_stride();
    const auto total = [&](unsigned i) {
      return first[i / kTileVectors * stride + i % kTileVectors];
    };
    if (problem_.output_type == Type::kS32) {
      return for_each_vector([&](unsigned i) { sums[i] = Floats(total(i)); });
    }
    const bool is_integer = product.sum_type == Type::kS32;
    const float first_factor = 1 / headroom, last_factor = unit_of(product.weight_type) * headroom;
    const uint32_t scale_terms = product.scale_terms;
    Integers finite_lanes = finite_lanes_;
    for_each_vector([&](unsigned i) {
      Floats sum = is_integer ? to_floats(Integers(total(i))) * first_factor : Floats(total(i));
      for (uint32_t left = scale_terms; left; left &= left - 1) {
        sum *= terms_[std::countr_zero(left)][i];
      }
      sums[i] = sum *= last_factor;
      finite_lanes &= is_finite(sum);
    });
    finite_lanes_ = finite_lanes;
  }

  void load_sums(int weight, Floats* sums) {
    const Product& product = problem_.products[weight];
    load_scaled(product, totals_[weight], 1, sums);
    if (!with_headroom_) return;
    Strip again;
    load_scaled(product, with_headroom_[weight], kHeadroom, again);
    for_each_vector([&](int i) { sums[i] = select(is_finite(sums[i]), sums[i], again[i]); });
  }

  void run(const Step& step, int place) {
    Floats* result = results_[place];
    values_[place] = result;
    const Floats *x = values_[step.arguments[0]], *y = values_[step.arguments[1]],
                 *z = values_[step.arguments[2]];
    const auto map = [&](auto function) {
      for_each_vector([&](int i) { result[i] = Floats(function(i)); });
    };
    const int32_t number = step.number;
    switch (step.operation) {
      using enum Operation;
      case kSum: return load_sums(number, result);
      case kTerm: values_[place] = terms_[number]; return;
      case kConstant: return map([&](int) { return Integers{} + number; });
      case kAdd: return map([&](int i) { return x[i] + y[i]; });
      case kSub: return map([&](int i) { return x[i] - y[i]; });
      case kMul: return map([&](int i) { return x[i] * y[i]; });
      case kDiv: return map([&](int i) { return x[i] / y[i]; });
      case kNeg: return map([&](int i) { return -x[i]; });
      case kAbs: return map([&](int i) { return abs(x[i]); });
      case kSquare: return map([&](int i) { return x[i] * x[i]; });
      case kIntegerPow: return map([&](int i) { return integer_pow(x[i], number); });
      case kMax: return map([&](int i) { return max(x[i], y[i]); });
      case kMin: return map([&](int i) { return min(x[i], y[i]); });
      case kClamp: return map([&](int i) { return min(max(x[i], y[i]), z[i]); });
      case kExp: return map([&](int i) { return exp(x[i]); });
      case kLogistic: return map([&](int i) { return logistic(x[i]); });
      case kTanh: return map([&](int i) { return tanh(x[i]); });
      case kErf: return map([&](int i) { return erf(x[i]); });
      case kErfc: return map([&](int i) { return erfc(x[i]); });
      case kEq: return map([&](int i) { return x[i] == y[i]; });
      case kNe: return map([&](int i) { return x[i] != y[i]; });
      case kLt: return map([&](int i) { return x[i] < y[i]; });
      case kLe: return map([&](int i) { return x[i] <= y[i]; });
      case kGt: return map([&](int i) { return x[i] > y[i]; });
      case kGe: return map([&](int i) { return x[i] >= y[i]; });
      case kIsFinite: return map([&](int i) { return is_finite(x[i]); });
      case kAnd: return map([&](int i) { return Words(x[i]) & Words(y[i]); });
      case kOr: return map([&](int i) { return Words(x[i]) | Words(y[i]); });
      case kNot: return map([&](int i) { return ~Words(x[i]); });
      case kSelectN: return map([&](int i) { return select(Integers(x[i]), z[i], y[i]); });
      case kConvertElementType: return map([&](int i) { return to_floats(Integers(x[i]) & 1); });
      case kCount: return;
    }
  }

  void store(const Floats* values) const {
    if (problem_.output_type == Type::kBF16)
      return store([&](int i) { return to_bf16(values[i]); });
    store([&](int i) { return Words(values[i]); });
  }

  void store(std::invocable<int> auto vector_number) const {
    using Element = std::remove_cvref_t<decltype(vector_number(0)[0])>;
    auto* output = reinterpret_cast<Element*>(problem_.output) +
                   token_ * problem_.products[0].rows + strip_.begin;
    for (int i = 0, left = strip_.size(); left > 0; ++i, left -= kLanes, output += kLanes) {
      const auto vector = vector_number(i);
      if (left >= kLanes) [[likely]] {
        std::memcpy(output, &vector, sizeof vector);
      } else {
        std::memcpy(output, &vector, left * sizeof(Element));
      }
    }
  }

  const Problem& problem_;
  const Totals *const totals_, *with_headroom_;
  Range strip_;
  int64_t token_;
  unsigned vectors_;
  Integers finite_lanes_;
  const Floats* values_[kMaxSteps];  // of each step, in one of the two arrays below
  Strip terms_[kMaxTerms], results_[kMaxSteps];
};

// Writes a strip again, for which some sums have overflowed or were not finite to begin with.
[[gnu::noinline]] inline void write_with_headroom(const Problem& problem, Summation sum,
                                                  Epilogue& epilogue, Range tokens, Range strip) {
  constexpr int64_t kTokens = 64;
  Words storage[kMaxProducts][kTokens * kStripVectors];
  for (const Range part : Pieces{tokens, kTokens}) {
    Totals totals[kMaxProducts];
    for (int i = 0; i < problem.product_count; ++i) {
      totals[i] = {{part, strip}, storage[i]};
      // Integer totals cannot overflow, so only their scaling needs the headroom.
      sum(problem.products[i], totals[i], problem.products[i].sum_type != Type::kS32);
    }
    epilogue.write(part, strip, totals);
  }
}

[[gnu::noinline]] inline void run_task(const Problem& problem, const Task& task, Summation sum) {
  Words storage[kMaxTaskOutputs / kLanes];
  Totals totals[kMaxProducts];
  for (int i = 0; i < problem.product_count; ++i) {
    totals[i] = {task, storage + i * std::size(storage) / problem.product_count};
    sum(problem.products[i], totals[i], false);
  }
  Epilogue epilogue(problem, totals);
  for (const Range strip : Pieces{task.rows, kStripRows}) {
    if (epilogue.write(task.tokens, strip)) continue;
    write_with_headroom(problem, sum, epilogue, task.tokens, strip);
  }
}

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
