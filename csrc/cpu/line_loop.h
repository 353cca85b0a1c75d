// The loops for a single token and a [k, row] weight.
//
// A line is one element along K of all the rows. A pass reads 8 or 16 lines side by side from end
// to end, so the weight is read once and in long runs, and only the sums stay in the cache. It
// moves on by a column, which is one vector's worth of bytes of each line.
#pragma once

#include "groups.h"
#include "single_token.h"
#include "totals.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

template <Type kWeight, class Arithmetic, bool kHasZeroPoints>
class LineLoop {
  using Token = SingleToken<kWeight, Arithmetic, false, kIterationSteps>;
  using Activation = typename Arithmetic::Activation;
  using Accumulator = typename Arithmetic::Accumulator;

  static constexpr int kBits = bits_of(kWeight);
  static constexpr int kColumnBytes = sizeof(Words);
  static constexpr int kColumnVectors = 32 / kBits;  // of rows
  static constexpr int kColumnRows = kColumnVectors * kLanes;
  static_assert(kStripRows % kColumnRows == 0);
  static constexpr int64_t kBandRows = 8192;
  // So many lines are decoded together, which is what fills a word with bytes.
  static constexpr int kLines = 4;

 public:
  [[gnu::noinline]] static void sum(const Product& product, const Totals& totals) {
    LineLoop loop(product, totals);
    for (const Range band : Pieces{totals.task.rows, kBandRows}) loop.add_band(band);
  }

 private:
  LineLoop(const Product& product, const Totals& totals) : product_(product), totals_(totals) {}

  void add_band(Range band) {
    std::fill_n(sums_, round_up(band.size(), kStripRows) / kLanes, Accumulator{});
    for (Iteration each(product_); each.k.size() > 0; each.advance(product_)) {
      const Token token(product_, each);
      int64_t begin = each.k.begin;
      for (int segment = 0; segment < each.segments; ++segment) {
        if constexpr (kHasZeroPoints) begin_segment(each, segment, band);
        const int64_t end =
            std::min(each.k.begin + each.segment_ends[segment] * kStepK, each.k.end);
        for (const Range lines : Pieces{{begin, end}, pass_lines_}) {
          add_pass(band, lines, token.activations + (lines.begin - each.k.begin), token.book);
        }
        begin = end;
        end_segment(token, each, segment, band);
      }
    }
  }

  [[gnu::noinline, gnu::flatten]] void add_pass(Range band, Range lines, const Activation* token,
                                                Words book) {
    const int64_t run_stride = product_.run_stride, stride = run_stride * kBits / 8;
    const int pass_lines = pass_lines_;
    const int64_t columns = ceil_div(band.size(), kColumnRows);
    const std::byte* first = product_.values + lines.begin * stride + band.begin * kBits / 8;
    // A column may end in values of other rows, which do no harm, but not beyond the weight.
    const int64_t room = (product_.k - lines.end + 1) * run_stride - band.begin;
    const bool is_regular = run_stride * kBits % 8 == 0 && lines.size() == pass_lines;
    const int64_t columns_in_place = is_regular ? std::min(columns, room / kColumnRows) : 0;
    Prefetcher next_pass{first, stride, columns * kColumnBytes, pass_lines};
    int64_t column = 0;
    for (; column < columns_in_place; ++column) {
      next_pass.fetch_a_share();
      add_column(first + column * kColumnBytes, stride, pass_lines, token, book,
                 column * kColumnVectors);
    }
    for (; column < columns; ++column) {
      next_pass.fetch_a_share();
      const int64_t row = band.begin + column * kColumnRows;
      copy_edge({row, std::min(row + kColumnRows, band.end)}, lines);
      add_column(edge_.data(), kColumnBytes, pass_lines, token, book, column * kColumnVectors);
    }
  }

  // Memory is fastest when a few streams each go in its own order, so each takes several lines of
  // the next pass one after the other.
  struct Prefetcher {
    static constexpr int kStreamLines = 4, kShareBytes = kStreamLines * kColumnBytes;

    const std::byte* first;
    int64_t stride, run_bytes;
    int lines;
    int64_t position = lines * stride, run_end = position + run_bytes;

    [[gnu::always_inline]] void fetch_a_share() {
      for (int line = 0; line < lines; line += kStreamLines) {
        for (int byte = 0; byte < kShareBytes; byte += kCacheLineBytes) {
          prefetch_line(first, position + line * stride + byte);
        }
      }
      position += kShareBytes;
      if (position < run_end) return;
      position += stride - run_bytes;
      run_end += stride;
    }
  };

  [[gnu::noinline]] void copy_edge(Range rows, Range lines) {
    edge_ = {};
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      copy_values<kWeight>(product_, line * product_.run_stride + rows.begin, rows.size(),
                           &edge_[(line - lines.begin) * kColumnBytes]);
    }
  }

  void add_column(const std::byte* source, int64_t stride, int lines, const Activation* token,
                  Words book, int64_t first_vector) {
    using Decoded = Values<kWeight, kLines, Token::kAmplifies>;
    typename Token::Chain chains[kColumnVectors];
#pragma GCC unroll 1
    for (int line = 0; line < lines; line += kLines, source += kLines * stride) {
      Decoded values[kColumnVectors];
      unrolled<kColumnVectors>([&](int vector) {
        values[vector] = {{}, book, kHasZeroPoints ? zero_points_[first_vector + vector] : Words{}};
        unrolled<Decoded::kWords>(
            [&](int i) { values[vector].words[i] = word_of(source, stride, vector, i); });
      });
      // The vectors take turns, to hide the latency of each one's additions.
      unrolled<kLines * sizeof(Activation) / 4>([&](int i) {
        const Words activations = broadcast_fragment(token + line, i);
        unrolled<kColumnVectors>([&](int vector) {
          chains[vector].add(activations, Arithmetic::weights(values[vector], i));
        });
      });
    }
    unrolled<kColumnVectors>(
        [&](int vector) { sums_[first_vector + vector] += chains[vector].total(); });
  }

  // Word i of the rows in one of a column's vectors, as Values takes it. Zips stay within 16 bytes,
  // so the vectors take turns in holding four rows. With 4 bits, two share eight as even and odd.
  static Words word_of(const std::byte* source, int64_t stride, int vector, int i) {
    const auto line = [&](int number) { return load<Words>(source + number * stride); };
    if (kBits == 32) return line(i);
    if (kBits == 16) return zip<2>(line(2 * i), line(2 * i + 1))[vector];
    const int quarter = kBits == 4 ? vector / 2 : vector;
    const auto pair = [&](int first) { return zip<1>(line(first), line(first + 1))[quarter / 2]; };
    const Words word = zip<2>(pair(4 * i), pair(4 * i + 2))[quarter % 2];
    return kBits == 4 && vector % 2 ? word >> 4 : word;
  }

  using Column = std::array<Words, kColumnVectors>;

  static Column zip_even_and_odd(Column column) {
    unrolled<kBits == 4 ? kColumnVectors / 2 : 0>([&](int i) {
      const auto [low, high] = zip<4>(column[2 * i], column[2 * i + 1]);
      column[2 * i] = low;
      column[2 * i + 1] = high;
    });
    return column;
  }

  // Transposes a column as a matrix of kOuter runs, whose elements are 16 bytes.
  template <int kOuter>
  static void transpose(const void* source, void* destination) {
    constexpr int kInner = sizeof(Column) / 16 / kOuter;
    unrolled<kOuter * kInner>([&](int i) {
      std::memcpy(static_cast<std::byte*>(destination) + (i % kInner * kOuter + i / kInner) * 16,
                  static_cast<const std::byte*>(source) + i * 16, 16);
    });
  }

  [[gnu::noinline]] void begin_segment(const Iteration& iteration, int segment, Range band) {
    Words in_order[kStripVectors] = {};
    for (const Range strip : Pieces{band, kStripRows}) {
      load_zero_points<kWeight>(product_, iteration, segment, strip, in_order);
      Words* zero_points = zero_points_ + (strip.begin - band.begin) / kLanes;
      for (int vector = 0; vector < kStripVectors; vector += kColumnVectors) {
        Column column;
        transpose<kLanes / 4>(in_order + vector, &column);
        // Three zips restore the order of eight elements, so two undo one.
        std::ranges::copy(zip_even_and_odd(zip_even_and_odd(column)), zero_points + vector);
      }
    }
  }

  [[gnu::noinline]] void end_segment(const Token& token, const Iteration& iteration, int segment,
                                     Range band) {
    for (const Range strip : Pieces{band, kStripRows}) {
      Accumulator* sums = sums_ + (strip.begin - band.begin) / kLanes;
      Accumulator in_order[kStripVectors];
      unrolled<kStripVectors / kColumnVectors>([&](int number) {
        Column column;
        unrolled<kColumnVectors>([&](int i) {
          Accumulator& sum = sums[number * kColumnVectors + i];
          column[i] = Words(token.corrected(sum, segment));
          sum = Accumulator{};
        });
        column = zip_even_and_odd(column);
        transpose<kColumnVectors>(&column, in_order + number * kColumnVectors);
      });
      add_segment(product_, iteration, segment, strip, in_order, totals_.at(0, strip.begin));
    }
  }

  const Product& product_;
  const Totals totals_;
  // Short lines need to be many, for the prefetches to make long runs. Lines that are whole pages
  // apart share a set of the L1 cache, which holds only eight.
  const int pass_lines_ = bytes_of(kWeight, product_.run_stride) < 4096 ? kStepK : 8;
  // These are for the present segment, and have each column's rows in the order of `word_of`.
  Accumulator sums_[kBandRows / kLanes];
  Words zero_points_[kHasZeroPoints ? kBandRows / kLanes : 1];
  std::array<std::byte, kStepK * kColumnBytes> edge_;
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
