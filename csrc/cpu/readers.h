// One reader for each layout of the weight. All bring it into the form where a lane is a row.
//
// After `begin_strip`, `panel` gives one span of one of the strip's vectors of rows, which can be
// read without checks: at an edge of the weight it is a copy that zeros fill up. A panel's `block`
// is kBlockSteps steps of words for Values. Its `prefetch` is called once for each step, and
// fetches as much as a step reads. Where a panel has `advance`, that moves it on to the next
// vector, and it is good for `vectors` of them.
#pragma once

#include <algorithm>

#include "memory.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

template <Layout, Type, class Arithmetic, int kSteps>
class Reader;

template <Type kType, class Arithmetic>
class Reader<Layout::kSparse, kType, Arithmetic, kIterationSteps> {
  static constexpr int kBits = bits_of(kType);
  static constexpr int kBlockValues = values_per_block(kType);
  static constexpr int kRowBytes = kBlockValues * kBits / 8;
  // An iteration reads more streams than the hardware's prefetcher follows.
  static constexpr int64_t kPrefetchRows = 64;

  // Puts a row's bytes into the order in which the arithmetic takes their values. In a 4-bit block,
  // value 2t + j of step s is nibble 4j + s of word t, so the two nibbles of a byte are two steps.
  static Words in_order(Words bytes) {
    constexpr Words kOrder = for_each_lane([](int lane) {
      uint32_t word = 0;
      for (int byte = 0; byte < 4; ++byte) {
        const int value = Arithmetic::kept_value(lane % 2 * 4 + byte), half = lane / 2 % 2;
        word |= (kBits == 4 ? 2 * value + half : value + 8 * half) << 8 * byte;
      }
      return word;
    });
    return kBits == 4 || Arithmetic::kept_value(1) != 1 ? shuffle_bytes(bytes, kOrder) : bytes;
  }

 public:
  static constexpr int kBlockSteps = 2 * kBlockValues / kStepK;

  static int64_t band_rows(const Task& task) { return task.rows.size(); }

  struct Panel {
    const std::byte* values;
    const uint16_t* indices;
    int64_t stride;  // in rows
    int64_t ahead_in_values, ahead_in_indices;
    int vectors;

    void advance() {
      values += kLanes * kRowBytes;
      indices += kLanes;
    }

    auto block(int64_t block) const {
      const std::byte* source = values + block * stride * kRowBytes;
      const auto w = load_transposed(source, kRowBytes, [](Words row) { return in_order(row); });
      if constexpr (kBits == 32) {
        const auto rest = load_transposed(source + 16, kRowBytes);
        return std::array{w[0], w[1], w[2], w[3], rest[0], rest[1], rest[2], rest[3]};
      } else if constexpr (kBits == 4) {
        return std::array{w[0], w[1], w[0] >> 4, w[1] >> 4, w[2], w[3], w[2] >> 4, w[3] >> 4};
      } else {
        return w;
      }
    }

    Words indices_of(int64_t step) const { return load_widened(indices + step * stride); }

    [[gnu::always_inline]] void prefetch(int64_t block, int step) const {
      constexpr int kStepBytes = kLanes * kRowBytes / kBlockSteps;
      for (int byte = 0; byte < kStepBytes; byte += kCacheLineBytes) {
        if (step * kStepBytes % kCacheLineBytes != 0) break;
        prefetch_line(values + block * stride * kRowBytes,
                      ahead_in_values + step * kStepBytes + byte);
      }
      prefetch_line(indices + (block * kBlockSteps + step) * stride, ahead_in_indices);
    }
  };

  explicit Reader(const Product& product) : product_(product) {}

  void begin_strip(Range band, Range strip, Range k) {
    const int64_t step = k.begin / kStepK;
    values_ = product_.values + (step / kBlockSteps * product_.rows + strip.begin) * kRowBytes;
    indices_ = product_.indices + step * product_.rows + strip.begin;
    band_rows_ = band.size();
    rows_left_ = band.end - strip.begin;
    k_ = k.size();
  }

  Panel panel(int vector) {
    const int64_t row = vector * kLanes, stride = product_.rows;
    // Beyond the band's last row comes its first one of the next iteration.
    const int64_t ahead = std::min(kPrefetchRows, band_rows_);
    const bool wraps = row + ahead >= rows_left_;
    const int64_t rows_ahead = wraps ? ahead - band_rows_ : ahead;
    const int64_t steps_ahead = wraps ? kIterationSteps : 0;
    const int64_t rows_alike = rows_left_ - row - (wraps ? 0 : ahead);
    Panel panel{values_ + row * kRowBytes,
                indices_ + row,
                stride,
                (steps_ahead / kBlockSteps * stride + rows_ahead) * kRowBytes,
                (steps_ahead * stride + rows_ahead) * 2,
                int(std::clamp<int64_t>(rows_alike / kLanes, 1, kStripVectors - vector))};
    // Padding faces zeros, which hide any integer but not NaN.
    const bool has_padding = !is_integer(kType) && k_ % kStepK != 0;
    if (row + kLanes <= rows_left_ && !has_padding) [[likely]] {
      return panel;
    }
    copy_edge(row);
    return {reinterpret_cast<const std::byte*>(edge_.values), edge_.indices, kLanes, 0, 0, 1};
  }

 private:
  [[gnu::noinline]] void copy_edge(int64_t first_row) {
    const int64_t rows = std::min<int64_t>(kLanes, rows_left_ - first_row), stride = product_.rows;
    edge_ = {};
    for (int64_t block = 0, left = k_ / 2; left > 0; ++block, left -= kBlockValues) {
      const bool is_short = !is_integer(kType) && left < kBlockValues;
      for (int64_t row = 0; row < rows; ++row) {
        std::copy_n(values_ + (block * stride + first_row + row) * kRowBytes,
                    is_short ? left * kBits / 8 : kRowBytes, edge_.values[block][row]);
      }
    }
    for (int step = 0; step * kStepK < k_; ++step) {
      std::copy_n(indices_ + step * stride + first_row, rows, edge_.indices + step * kLanes);
    }
  }

  const Product& product_;
  const std::byte* values_;
  const uint16_t* indices_;
  int64_t band_rows_, rows_left_, k_;
  struct {
    std::byte values[kIterationSteps / kBlockSteps][kLanes][kRowBytes];
    uint16_t indices[kIterationSteps * kLanes];
  } edge_;
};

// Whether a reader gives every eight values as their four even ones and then their four odd ones.
// That spares it all shuffles, and the tokens are packed in the same order.
template <Layout kLayout, Type kType>
inline constexpr bool kSplitsEvenAndOdd = kLayout == Layout::kKMajor && bits_of(kType) == 4;

template <Type kType, class Arithmetic, int kSteps>
class Reader<Layout::kKMajor, kType, Arithmetic, kSteps> {
  static constexpr int kBits = bits_of(kType);
  static constexpr int kRowBytes = kSteps * kStepK * kBits / 8;
  static constexpr bool kHasLongSpans = kSteps > kIterationSteps;
  static constexpr int64_t kPrefetchRows = kHasLongSpans ? kLanes : 32;

 public:
  static constexpr int kBlockSteps = kBits == 4 ? 2 : 1;

  // Short spans of many rows would scatter the reads. But each band reads all the tokens, and many
  // of those outgrow the L2 cache.
  static int64_t band_rows(const Task& task) {
    return kHasLongSpans ? kStripRows : task.tokens.size() > 16 ? 64 : 32;
  }

  struct Panel {
    const std::byte* values;
    int64_t stride, ahead;  // in bytes
    uint64_t swizzle;
    int vectors;

    void advance() { values += kLanes * stride; }

    auto block(int64_t block) const {
      if constexpr (kBits == 4) {
        const auto w = load_transposed(values + 16 * block, stride);
        return std::array{w[0], w[0] >> 4, w[1], w[1] >> 4, w[2], w[2] >> 4, w[3], w[3] >> 4};
      } else {
        constexpr int kLoads = kBits / 8;
        std::array<Words, 4 * kLoads> words;
        unrolled<kLoads>([&](int i) {
          const auto w = load_transposed(values + 16 * (block * kLoads + i), stride);
          unrolled<4>([&](int j) { words[4 * i + j] = w[j]; });
        });
        return words;
      }
    }

    // The rows take turns, which memory serves faster than one row after the other.
    [[gnu::always_inline]] void prefetch(int64_t block, int step) const {
      constexpr int kStepBytes = kLanes * kStepK * kBits / 8;
      for (int byte = 0; byte < kStepBytes; byte += kCacheLineBytes) {
        const uint64_t done = (block * kBlockSteps + step) * kStepBytes + byte;
        const uint64_t line = done / kCacheLineBytes;
        prefetch_line(values,
                      ahead + line % kLanes * stride + (line / kLanes ^ swizzle) * kCacheLineBytes);
      }
    }
  };

  explicit Reader(const Product& product)
      : product_(product), stride_(product.run_stride * kBits / 8) {}

  // A band is a single strip.
  void begin_strip(Range, Range strip, Range k) {
    strip_ = strip;
    k_ = k;
    // Beyond its last row comes its first one of the next span, or else the next band.
    wrap_ =
        k.end < product_.k ? k.size() * kBits / 8 - strip.size() * stride_ : -k.begin * kBits / 8;
    end_in_place_ = product_.run_stride * kBits % 8 == 0 ? strip.end : 0;
    // A short block goes on into the next rows. That faces zeros, which hide any integer.
    if (const int64_t beyond = padded_k() - k.size()) {
      const int64_t rows = is_integer(kType) ? product_.rows - ceil_div(beyond, product_.k) : 0;
      end_in_place_ = std::min(end_in_place_, rows);
    }
  }

  Panel panel(int vector) {
    const int64_t row = strip_.begin + vector * kLanes;
    if (row + kLanes > end_in_place_) [[unlikely]] {
      copy_edge({row, std::min(row + kLanes, strip_.end)});
      return {reinterpret_cast<const std::byte*>(edge_), kRowBytes, 0, 0, 1};
    }
    const bool wraps = row + kPrefetchRows >= strip_.end;
    const int64_t end_alike = std::min(end_in_place_, strip_.end - (wraps ? 0 : kPrefetchRows));
    // Rows that are a power of two apart fill a set of the L1 cache, so the prefetches keep away
    // from the set that is being read.
    const uint64_t swizzle = kHasLongSpans && k_.size() == kSteps * kStepK ? 4 : 0;
    return {product_.values + row * stride_ + k_.begin * kBits / 8, stride_,
            kPrefetchRows * stride_ + (wraps ? wrap_ : 0), swizzle,
            std::max(1, int(end_alike - row) / kLanes)};
  }

 private:
  int64_t padded_k() const { return round_up(k_.size(), kBlockSteps * kStepK); }

  [[gnu::noinline]] void copy_edge(Range rows) {
    for (auto& row : edge_) std::fill_n(row, bytes_of(kType, padded_k()), std::byte{0});
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      copy_values<kType>(product_, row * product_.run_stride + k_.begin, k_.size(),
                         edge_[row - rows.begin]);
    }
  }

  const Product& product_;
  const int64_t stride_;  // in bytes
  Range strip_, k_;
  int64_t wrap_;          // in bytes
  int64_t end_in_place_;  // Rows from here on have to be copied.
  std::byte edge_[kLanes][kRowBytes];
};

// A line is one element along K of all the rows, as in line_loop.h. A vector of rows is only a part
// of a cache line, and an iteration's lines are often a power of two apart, so they would evict
// each other before the next vector comes. The reader therefore copies slabs that are one cache
// line wide. It transposes narrow values on the way, so that a word holds one byte of four lines.
template <Type kType, class Arithmetic>
class Reader<Layout::kMMajor, kType, Arithmetic, kIterationSteps> {
  static constexpr int kBits = bits_of(kType);
  static constexpr int kVectorBytes = sizeof(Words);
  static constexpr int kLineVectors = kCacheLineBytes / kVectorBytes;
  static constexpr int64_t kSlabRows = kCacheLineBytes * 8 / kBits;
  static constexpr int kSlabVectors = kSlabRows / kLanes;
  static constexpr int kStepLines = ceil_div(kStepK, kSlabVectors);

  // The band's next iteration is fetched in the order of memory, where it is a run for each line.
  struct Prefetcher {
    int64_t position, run_end;
  };

 public:
  static constexpr int kBlockSteps = 1;

  // An iteration of a band has to stay in the L2 cache, and wide values would outgrow it.
  static int64_t band_rows(const Task& task) {
    return kBits <= 8 ? task.rows.size() : std::min(task.rows.size(), 32 * kSlabRows);
  }

  struct Panel {
    const std::byte* words;
    Reader& reader;

    auto block(int block) const {
      constexpr int kWords = std::max(4, kStepK * kBits / 32), kWordLines = kStepK / kWords;
      std::array<Words, kWords> step;
      unrolled<kWords>([&](int i) {
        step[i] = word_at(words + (kWords * block + i) * kWordLines * kCacheLineBytes);
      });
      return step;
    }

    static Words word_at(const std::byte* source) {
      if (kBits == 4) return load_twice(source, kVectorBytes) >> kLaneNumbers % 2 * 4;
      if (kBits == 8) return load_strided(source, kVectorBytes);
      if (kBits == 32) return load<Words>(source);
      const auto* halves = reinterpret_cast<const uint16_t*>(source);
      return load_widened(halves) | load_widened(halves + kCacheLineBytes / 2) << 16;
    }

    [[gnu::always_inline]] void prefetch(int, int) const {
      Prefetcher& next = reader.next_;
      for (int line = 0; line < kStepLines; ++line) {
        prefetch_line(reader.values_, next.position + line * kCacheLineBytes);
      }
      next.position += kStepLines * kCacheLineBytes;
      if (next.position >= next.run_end) [[unlikely]] {
        next.run_end += reader.stride_;
        next.position = next.run_end - reader.run_bytes_;
      }
    }
  };

  explicit Reader(const Product& product)
      : product_(product), values_(product.values), stride_(product.run_stride * kBits / 8) {}

  void begin_strip(Range band, Range strip, Range k) {
    first_vector_ = (strip.begin - band.begin) / kLanes;
    if (first_vector_ > 0) return;
    band_ = band;
    k_ = k;
    run_bytes_ = bytes_of(kType, band.size());
    if (k.begin == 0) prefetch_first_iteration();
    // What follows the last iteration may be an expert without tokens, so it fetches itself again.
    next_.position = start_of_run(k.end < product_.k ? k.end : k.begin);
    next_.run_end = next_.position + run_bytes_;
  }

  Panel panel(int vector_in_strip) {
    const unsigned slab = (first_vector_ + vector_in_strip) / kSlabVectors;
    const unsigned vector = (first_vector_ + vector_in_strip) % kSlabVectors;
    if (vector == 0) [[unlikely]] {
      if (slab == 0 || !copies_ahead_) copy(slab);
      const bool is_last = (slab + 1) * kSlabRows >= band_.size();
      copies_ahead_ = !is_last && k_.size() == kIterationK && is_regular(slab + 1, k_);
    }
    // Each vector copies a share of the next slab, so that the arithmetic hides the loads.
    if (copies_ahead_) {
      constexpr int kShare = kIterationK / kSlabVectors;
      const int64_t line = vector * kShare;
      copy_lines(source_of(slab + 1) + line * stride_, stride_, kShare,
                 slabs_[(slab + 1) % 2] + line * kLineVectors);
    }
    const unsigned byte = vector * kLanes * kBits / 8;
    if (kBits > 8) return {reinterpret_cast<const std::byte*>(slabs_[slab % 2]) + byte, *this};
    // Within each 16 bytes, vector i of four has the words for bytes 4i to 4i + 3 of the lines.
    const Words* holder = slabs_[slab % 2] + byte / kVectorBytes * 4 + byte / 4 % 4;
    const unsigned in_holder = byte % kVectorBytes / 16 * 16 + byte % 4 * 4;
    return {reinterpret_cast<const std::byte*>(holder) + in_holder, *this};
  }

 private:
  int64_t start_of_run(int64_t line) const {
    return (line * product_.run_stride + band_.begin) * kBits / 8;
  }

  // No earlier iteration has fetched it, and memory is slow to give it slab by slab.
  [[gnu::always_inline]] void prefetch_first_iteration() const {
    for (int64_t line = 0; line < k_.end; ++line) {
      for (int64_t byte = 0; byte < run_bytes_; byte += kCacheLineBytes) {
        prefetch_line(values_, start_of_run(line) + byte);
      }
    }
  }

  int64_t first_row_of(int64_t slab) const { return band_.begin + slab * kSlabRows; }

  const std::byte* source_of(int64_t slab) const {
    return values_ + k_.begin * stride_ + uint64_t(first_row_of(slab)) * kBits / 8;
  }

  // Whether whole cache lines can be read where they lie. Values of other rows do no harm.
  bool is_regular(int64_t slab, Range lines) const {
    const int64_t end = (lines.end - 1) * product_.run_stride + first_row_of(slab + 1);
    return product_.run_stride * kBits % 8 == 0 && lines.size() % kStepK == 0 &&
           end <= product_.k * product_.run_stride;
  }

  [[gnu::noinline]] void copy(int64_t slab) {
    const int64_t row = first_row_of(slab), rows = std::min(kSlabRows, band_.end - row);
    for (const Range step : Pieces{k_, kStepK}) {
      const int64_t line = step.begin - k_.begin;
      Words* destination = slabs_[slab % 2] + line * kLineVectors;
      if (is_regular(slab, step)) {
        copy_lines(source_of(slab) + line * stride_, stride_, kStepK, destination);
        continue;
      }
      std::byte lines[kStepK][kCacheLineBytes] = {};
      for (int64_t k = step.begin; k < step.end; ++k) {
        copy_values<kType>(product_, k * product_.run_stride + row, rows, lines[k - step.begin]);
      }
      copy_lines(reinterpret_cast<const std::byte*>(lines), kCacheLineBytes, kStepK, destination);
    }
  }

  static void copy_lines(const std::byte* source, int64_t stride, int lines, Words* destination) {
    for (int line = 0; line < lines; line += 4, source += 4 * stride) {
      unrolled<kLineVectors>([&](int column) {
        const auto of = [&](int i) {
          return load<Words>(source + i * stride + column * kVectorBytes);
        };
        if constexpr (kBits > 8) {
          unrolled<4>([&](int i) { destination[i * kLineVectors + column] = of(i); });
        } else {
          const auto first = zip<1>(of(0), of(1)), second = zip<1>(of(2), of(3));
          unrolled<4>([&](int i) {
            destination[4 * column + i] = zip<2>(first[i / 2], second[i / 2])[i % 2];
          });
        }
      });
      destination += 4 * kLineVectors;
    }
  }

  const Product& product_;
  const std::byte* const values_;
  const int64_t stride_;  // in bytes
  Range band_, k_;
  int64_t run_bytes_;
  unsigned first_vector_;
  bool copies_ahead_;
  Prefetcher next_;
  Words slabs_[2][kIterationK * kLineVectors];
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
