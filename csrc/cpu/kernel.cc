// The 2:4 product. This file is compiled once for each instruction set.
//
// The weight is never expanded: each row picks the activations that face its values, with one
// shuffle for each multiplication. These are the loops, from the outside in:
//
//   iteration  a few blocks along K, each a contiguous run of the task's rows
//   tokens     a tile's worth, staged once for the whole sweep
//   rows       one vector of them; the tile's accumulators are in registers from here on
//   block      loaded and transposed
//   fragment   decoded once, and multiplied by every token
//
// Rows are swept inside an iteration because they are contiguous in memory. The order of the
// additions depends on K and the token tile alone, so any division of the rows gives the same bits.
#include <algorithm>
#include <type_traits>

#include "arithmetic.h"
#include "operands.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {
namespace {

static_assert(kMaxTile % kLanes == 0 && kMaxTile % kTileTokens == 0);

// An iteration reads more streams than the hardware's prefetcher follows, so we prefetch this many
// rows ahead.
constexpr int64_t kPrefetchRows = 64;

// With few tokens, each has several independent chains of additions, to hide the latency of a
// multiply-add.
constexpr int kMinChains = 4;

// A tile has 1, 2, 4, 8, 12 or 16 tokens.
constexpr int next_tile_size(int tokens) { return tokens < 4 ? 2 * tokens : tokens + 4; }

template <Type kWeight, class Arithmetic>
class TaskRunner {
  static constexpr int kBlockK = Block<kWeight>::kK;
  static constexpr int kIterationK = kIterationBlocks * kBlockK;
  static constexpr int kFragments = Block<kWeight>::kValues / Arithmetic::kFragmentValues;

  static_assert(kIterationK / 2 * 128 * 255 < 1 << 24,
                "f32 must hold an iteration's 8-bit sums exactly");

  using Accumulator = typename Arithmetic::Accumulator;
  using Weights = Panel<kWeight>;
  using Tokens = StagedTokens<Arithmetic, kBlockK>;

 public:
  TaskRunner(const Product& product, const Task& task)
      : product_(product), task_(task), padded_tokens_(padded_tokens(task.tokens.size())) {}

  void run() {
    std::fill_n(totals_, ceil_div(task_.rows.size(), kLanes) * padded_tokens_, Words{});
    for (Range iteration = iteration_after({0, 0}); iteration.size() > 0;
         iteration = iteration_after(iteration)) {
      for (int64_t token = task_.tokens.begin; token < task_.tokens.end; token += kTileTokens) {
        sweep_rows({token, std::min(token + kTileTokens, task_.tokens.end)}, iteration);
      }
    }
    if (product_.output_type == Type::kBF16) {
      write_output([](Words totals) { return to_bf16(Floats(totals)); });
    } else {
      write_output([](Words totals) { return totals; });
    }
  }

 private:
  // An iteration never crosses from one group's scales to the next. The one after the last is
  // empty.
  Range iteration_after(Range iteration) const {
    const int64_t group_end = round_up(iteration.end + 1, product_.group_size);
    return {iteration.end, std::min({iteration.end + kIterationK, group_end, product_.k})};
  }

  // Adds one iteration to the totals of these tokens, with the smallest tile that holds them.
  template <int kTokens = 1>
  void sweep_rows(Range tokens, Range iteration) {
    if constexpr (kTokens < kTileTokens) {
      if (tokens.size() > kTokens) return sweep_rows<next_tile_size(kTokens)>(tokens, iteration);
    }
    const Range rows = task_.rows, next_iteration = iteration_after(iteration);
    const Tokens staged(product_, tokens, iteration, kTokens);
    const Weights weights = Weights::of(product_, iteration);
    const Weights next_weights =
        next_iteration.size() > 0 ? Weights::of(product_, next_iteration) : weights;

    for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
      const int64_t ahead = row + std::min(kPrefetchRows, rows.size());
      const Weights upcoming =
          ahead < rows.end ? weights.from_row(ahead) : next_weights.from_row(ahead - rows.size());
      Weights panel = weights.from_row(row);
      if (row + kLanes > rows.end) panel = edge_rows_.copy_of(panel, rows.end - row);
      multiply_tile<kTokens>(panel, upcoming, staged, totals_at(tokens.begin, row));
    }
  }

  template <int kTokens>
  [[gnu::flatten]] void multiply_tile(const Weights& panel, const Weights& upcoming,
                                      const Tokens& tokens, Words* totals) const {
    constexpr int kChains = ceil_div(kMinChains, kTokens);
    Accumulator accumulators[kTokens][kChains] = {};
    Accumulator zeros_accumulator = {};

    for (int b = 0; b < panel.blocks; ++b) {
      upcoming.prefetch(b);
      const Block<kWeight> block = panel.load(b);
      unrolled<kFragments>([&](int i) {
        const Fragment fragment = Arithmetic::fragment(block, i);
        unrolled<kTokens>([&](int token) {
          Accumulator& chain = accumulators[token][i % kChains];
          chain = Arithmetic::add(chain, fragment, i, tokens.at(b, token));
        });
        if constexpr (Arithmetic::kZero != 0) {
          zeros_accumulator = Arithmetic::add_zeros(zeros_accumulator, fragment);
        }
      });
    }

    const Floats scales = panel.scales ? load<Floats>(panel.scales) : Floats{} + 1;
    const bool exact = std::is_same_v<Accumulator, Integers> || product_.output_type == Type::kS32;
    unrolled<kTokens>([&](int token) {
      Accumulator sum = accumulators[token][0] - zeros_accumulator;
      unrolled<kChains - 1>([&](int chain) { sum += accumulators[token][chain + 1]; });
      if (exact) {
        totals[token] += Words(__builtin_convertvector(sum, Integers));
      } else {
        totals[token] = Words(multiply_add(Floats(sum), scales, Floats(totals[token])));
      }
    });
  }

  // `stored` turns a vector of totals into a vector of the result's elements.
  void write_output(auto stored) {
    constexpr int kElementBytes = sizeof(stored(Words{})) / kLanes;
    for (int64_t token = task_.tokens.begin; token < task_.tokens.end; ++token) {
      const auto write = [&](int64_t row, int64_t count) {
        const auto vector = stored(*totals_at(token, row));
        std::memcpy(product_.output + (token * product_.rows + row) * kElementBytes, &vector,
                    count * kElementBytes);
      };
      int64_t row = task_.rows.begin;
      for (; row + kLanes <= task_.rows.end; row += kLanes) write(row, kLanes);
      if (row < task_.rows.end) write(row, task_.rows.end - row);
    }
  }

  Words* totals_at(int64_t token, int64_t row) {
    return totals_ + (row - task_.rows.begin) / kLanes * padded_tokens_ +
           (token - task_.tokens.begin);
  }

  const Product product_;
  const Task task_;
  const int64_t padded_tokens_;
  EdgeRows<kWeight> edge_rows_;
  // The totals lie here as [vector of rows, token]. In the result itself tokens are often a power
  // of two apart, and would evict each other from the cache.
  Words totals_[kMaxTaskOutputs / kLanes];
};

template <Type kWeight, class Arithmetic>
void run(const Product& product, const Task& task) {
  TaskRunner<kWeight, Arithmetic>(product, task).run();
}

template <Type kWeight>
Kernel kernel_for(Types types) {
  using enum Type;
  constexpr bool kIsInteger = kWeight == kS8 || kWeight == kS4;
  if (types.accumulator != kF32 && !(kIsInteger && types.accumulator == kS32)) return nullptr;
#ifdef JAX_MMA_HAS_DOT_PRODUCTS
  if constexpr (kWeight == kBF16 || bits_of(kWeight) <= 8) {
    if (types.tokens == kBF16 && types.accumulator == kF32) return run<kWeight, Bf16Arithmetic>;
  }
  if constexpr (kIsInteger) {
    if (types.tokens == kS8 && types.accumulator == kS32) return run<kWeight, Int8Arithmetic>;
  }
#endif
  return types.tokens == kF32 ? run<kWeight, FloatArithmetic> : nullptr;
}

}  // namespace

Kernel kernel_for(Types types) {
  using enum Type;
  switch (types.weight) {
    case kF32: return kernel_for<kF32>(types);
    case kF16: return kernel_for<kF16>(types);
    case kBF16: return kernel_for<kBF16>(types);
#ifdef __F16C__  // without it, decoding fp8 is no faster than XLA's copy to bf16
    case kE4M3: return kernel_for<kE4M3>(types);
    case kE5M2: return kernel_for<kE5M2>(types);
#endif
    case kS8: return kernel_for<kS8>(types);
    case kS4: return kernel_for<kS4>(types);
    default: return nullptr;
  }
}

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
