// One reader for each layout of the weight. All bring it into the form where a lane is a row.
//
// After `begin_strip`, `panel` gives one iteration of one of the strip's vectors of rows, which can
// be read without checks: at an edge of the weight it is a copy that zeros fill up. A panel's
// `block` is kBlockSteps steps of words for Values. Its `prefetch` is called once for each step,
// and fetches as much as a step reads.
#pragma once

#include <algorithm>

#include "memory.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

template <Layout, Type, class Arithmetic>
class Reader;

template <Type kType, class Arithmetic>
class Reader<Layout::kSparse, kType, Arithmetic> {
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

    auto block(int block) const {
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

    // Bits 2i and 2i + 1 are the position of value i within its quad. They are stored XOR 4.
    Words positions(int step) const { return load_widened(indices + step * stride) ^ 0x4444; }

    [[gnu::always_inline]] void prefetch(int block, int step) const {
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
    Panel panel{values_ + row * kRowBytes, indices_ + row, stride,
                (steps_ahead / kBlockSteps * stride + rows_ahead) * kRowBytes,
                (steps_ahead * stride + rows_ahead) * 2};
    // Padding faces zeros, which hide any integer but not NaN.
    const bool has_padding = !is_integer(kType) && k_ % kStepK != 0;
    if (row + kLanes <= rows_left_ && !has_padding) [[likely]] {
      return panel;
    }
    copy_edge(row);
    return {reinterpret_cast<const std::byte*>(edge_.values), edge_.indices, kLanes, 0, 0};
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

template <Type kType, class Arithmetic>
class Reader<Layout::kKMajor, kType, Arithmetic> {
  static constexpr int kBits = bits_of(kType);
  static constexpr int kRowBytes = kIterationK * kBits / 8;

 public:
  static constexpr int kBlockSteps = 8 / kBits;

  // Each band reads all the tokens. Many of them outgrow the L2 cache, and then bands are wider.
  static int64_t band_rows(const Task& task) { return task.tokens.size() > 16 ? 64 : 32; }

  struct Panel {
    const std::byte* values;
    int64_t stride;  // in bytes
    int64_t ahead;

    auto block(int block) const {
      const auto w = load_transposed(values + 16 * block, stride);
      if constexpr (kBits == 8) {
        return w;
      } else {
        return std::array{w[0], w[0] >> 4, w[1], w[1] >> 4, w[2], w[2] >> 4, w[3], w[3] >> 4};
      }
    }

    [[gnu::always_inline]] void prefetch(int block, int step) const {
      constexpr int kStepBytes = kLanes * kRowBytes / kIterationSteps;
      for (int byte = 0; byte < kStepBytes; byte += kCacheLineBytes) {
        prefetch_line(values, ahead + (block * kBlockSteps + step) * kStepBytes + byte);
      }
    }
  };

  explicit Reader(const Product& product)
      : values_(product.values), stride_(bytes_of(kType, product.k)) {}

  void begin_strip(Range band, Range strip, Range k) {
    const int64_t column = k.begin * kBits / 8;
    start_ = strip.begin * stride_ + column;
    row_bytes_ = bytes_of(kType, k.size());
    rows_ = strip.size();
    // The next band is one run of memory, which is fetched in its own order.
    next_ = band.end * stride_ + band.size() * column + (strip.begin - band.begin) * row_bytes_;
  }

  Panel panel(int vector) {
    const int64_t row = vector * kLanes, start = start_ + row * stride_;
    if (row + kLanes <= rows_ && row_bytes_ % 16 == 0) [[likely]] {
      return {values_ + start, stride_, next_ + row * row_bytes_ - start};
    }
    copy_edge(values_ + start, std::min<int64_t>(kLanes, rows_ - row));
    return {edge_.data(), kRowBytes, 0};
  }

 private:
  [[gnu::noinline]] void copy_edge(const std::byte* source, int64_t rows) {
    edge_ = {};
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(source + row * stride_, row_bytes_, &edge_[row * kRowBytes]);
    }
  }

  const std::byte* const values_;
  const int64_t stride_;
  int64_t start_, next_, row_bytes_, rows_;
  std::array<std::byte, kLanes * kRowBytes> edge_;
};

// Here a line is one element along K of all the rows. A vector of rows is only a part of a cache
// line, and an iteration's lines are often a power of two apart, so they would evict each other
// before the next vector comes. The reader therefore copies each strip, and transposes it on the
// way, so that a word holds one byte of four lines.
template <Type kType, class Arithmetic>
class Reader<Layout::kMMajor, kType, Arithmetic> {
  static constexpr int kBits = bits_of(kType);
  static constexpr int kVectorBytes = sizeof(Words);
  static constexpr int kStripBytes = kStripRows * kBits / 8;
  static constexpr int kStepLines = ceil_div(kLanes * kStepK * kBits / 8, kCacheLineBytes);

  // The band's next iteration is fetched in the order of memory. It is runs of `run_bytes`.
  struct Prefetcher {
    const std::byte* weight;
    int64_t run, byte_in_run, run_bytes, stride;
  };

 public:
  static constexpr int kBlockSteps = 1;

  static int64_t band_rows(const Task& task) { return task.rows.size(); }

  struct Panel {
    const std::byte* words;
    Prefetcher& next;

    std::array<Words, 4> block(int block) const {
      std::array<Words, 4> quads;
      unrolled<4>([&](int i) {
        const std::byte* source = words + (4 * block + i) * 4 * kStripBytes;
        quads[i] = kBits == 8 ? load_strided(source, kVectorBytes)
                              : load_twice(source, kVectorBytes) >> kLaneNumbers % 2 * 4;
      });
      return quads;
    }

    [[gnu::always_inline]] void prefetch(int, int) {
      for (int line = 0; line < kStepLines; ++line) {
        prefetch_line(next.weight, next.run + next.byte_in_run + line * kCacheLineBytes);
      }
      next.byte_in_run += kStepLines * kCacheLineBytes;
      const bool is_done = next.byte_in_run >= next.run_bytes;
      next.run += is_done ? next.stride : 0;
      next.byte_in_run = is_done ? 0 : next.byte_in_run;
    }
  };

  explicit Reader(const Product& product)
      : values_(product.values),
        stride_(bytes_of(kType, product.rows)),
        size_(product.k * stride_) {}

  [[gnu::noinline]] void begin_strip(Range band, Range strip, Range k) {
    if (strip.begin == band.begin) {
      next_ = {values_, k.end * stride_ + band.begin * kBits / 8, 0, bytes_of(kType, band.size()),
               stride_};
    }
    const int64_t start = k.begin * stride_ + strip.begin * kBits / 8;
    // Bytes of other rows do no harm, so only the end of the weight needs care.
    if (k.size() % kStepK == 0 && start + (k.size() - 1) * stride_ + kStripBytes <= size_) {
      return transpose(values_ + start, stride_, k.size());
    }
    std::byte lines[kIterationK][kStripBytes] = {};
    for (int64_t line = 0; line < k.size(); ++line) {
      std::copy_n(values_ + start + line * stride_, bytes_of(kType, strip.size()), lines[line]);
    }
    transpose(reinterpret_cast<const std::byte*>(lines), kStripBytes, kIterationK);
  }

  // Within each 16 bytes, vector i of four has the words for bytes 4i to 4i + 3 of the lines.
  Panel panel(int vector) {
    const unsigned byte = vector * kLanes * kBits / 8;
    const unsigned holder = byte / kVectorBytes * 4 + byte / 4 % 4;
    const auto* words = reinterpret_cast<const std::byte*>(strip_);
    return {words + holder * kVectorBytes + byte % kVectorBytes / 16 * 16 + byte % 4 * 4, next_};
  }

 private:
  void transpose(const std::byte* source, int64_t stride, int64_t lines) {
    Words* destination = strip_;
    for (int64_t line = 0; line < lines; line += 4, source += 4 * stride) {
      unrolled<kStripBytes / kVectorBytes>([&](int column) {
        const auto of = [&](int i) {
          return load<Words>(source + i * stride + column * kVectorBytes);
        };
        const auto first = zip<1>(of(0), of(1)), second = zip<1>(of(2), of(3));
        unrolled<4>([&](int i) { *destination++ = zip<2>(first[i / 2], second[i / 2])[i % 2]; });
      });
    }
  }

  const std::byte* const values_;
  const int64_t stride_, size_;  // in bytes
  Prefetcher next_;
  Words strip_[kIterationK * kStripBytes / kVectorBytes];
};

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
