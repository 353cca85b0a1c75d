// One stage's worth of an operand in smem.
//
// A tile is kTileMn by kTileK stored elements. It consists of a few panels, each of which is one
// TMA box. Every kind of tile offers these members:
//   kBox                is the shape of that box.
//   load                fills the tile by TMA.
//   descriptor, offset  let wgmma read it directly.
//   read<kStride>       gives a thread the pairs of its two rows at k + kStride * (lane % 4), for
//                       an A that must be converted on the way.
//   QuadReader          gives it all its 4-bit codes for a 16-bit wgmma, by whole words. Each of
//   the
//                       two quads is one row's if kQuadsAreRows, and otherwise one half of K's.
//   kRowRun             says which rows `read` gives to a thread; see subtile_row.
#pragma once

#include "common/conversion.cuh"
#include "common/layouts.cuh"
#include "sm90/layouts.cuh"
#include "sm90/nibbles.cuh"

namespace jax_mma {

// The first element of an operand's tile.
struct TileOrigin {
  uint32_t matrix, mn, k;
};

// What a thread reads of a subtile at one k: a pair for each of its two rows.
template <class Element>
struct RowPairs {
  Pair<Element> half[2];
};

// Two elements that lie side by side in shared memory.
template <class Element>
JAX_MMA_DEVICE Pair<Element> load_pair(arch::SmemAddress address) {
  if constexpr (kBitsOf<Element> == 32) {
    return arch::bit_cast<Pair<float>>(arch::load_smem<uint64_t>(address));
  } else if constexpr (kBitsOf<Element> == 16) {
    return {arch::load_smem<uint32_t>(address)};
  } else if constexpr (kBitsOf<Element> == 8) {
    return {arch::permute_bytes(arch::load_smem<uint16_t>(address), 0, 0x0100)};
  } else {
    static_assert(kBitsOf<Element> == 4);
    // The product adds a copy of the byte, shifted so that its high nibble starts the upper half.
    return {arch::load_smem<uint8_t>(address) * 0x1001u};
  }
}

// A dense operand that is contiguous along K.
template <class Element, uint32_t kTileMn, uint32_t kTileK>
struct KMajorTile {
  using Panels = SwizzledPanels<Element, kTileMn, kTileK>;
  static constexpr uint32_t kBytes = Panels::kBytes;
  static constexpr BoxShape kBox = Panels::kBox;
  static constexpr uint32_t kRowRun = 1;

  static JAX_MMA_DEVICE void load(arch::SmemAddress tile, const arch::TensorMap& map,
                                  const TileSource& source, TileOrigin origin,
                                  arch::SmemAddress barrier) {
    Panels::load(tile, map, source, {origin.k, origin.mn, origin.matrix}, barrier);
  }

  static JAX_MMA_DEVICE MatrixDescriptor descriptor(arch::SmemAddress start) {
    constexpr uint32_t kUnused = 16;
    return Panels::descriptor(start, kUnused);
  }

  static JAX_MMA_DEVICE uint32_t offset(uint32_t mn, uint32_t k) {
    return Panels::unswizzled(mn, k);
  }

  template <uint32_t kStride>
  static JAX_MMA_DEVICE RowPairs<Element> read(arch::SmemAddress tile, uint32_t first_row,
                                               uint32_t k) {
    const uint32_t own_k = kStride * (arch::lane_index() % 4);
    const arch::SmemAddress own =
        tile + Panels::swizzled(first_row + subtile_row<kRowRun>(0), own_k);
    return {load_pair<Element>(Panels::beyond(own, 0, k)),
            load_pair<Element>(Panels::beyond(own, 8, k))};
  }

  // Four lanes load the same 16 bytes, for two wgmmas, and each takes one byte of every word.
  struct QuadReader {
    using Codes = Quad<Element, true>;
    static constexpr bool kQuadsAreRows = true;

    JAX_MMA_DEVICE explicit QuadReader(uint32_t first_row)
        : own(arch::computed_once(Panels::swizzled(first_row + subtile_row<kRowRun>(0), 0))),
          selector(arch::computed_once(
              Codes::selector(arch::lane_index() % 4, arch::lane_index() % 4 + 4))) {}

    JAX_MMA_DEVICE Codes read(arch::SmemAddress tile, uint32_t rows_on, uint32_t k,
                              uint32_t quad) const {
      const auto words =
          arch::load_smem<Words<4>>(Panels::beyond(tile + own, rows_on + 8 * quad, k / 32 * 32));
      return Codes::of(words[k % 32 / 8], words[k % 32 / 8 + 1], selector);
    }

    uint32_t own, selector;
  };
};

// A dense operand that is contiguous along M or N.
template <class Element, uint32_t kTileMn, uint32_t kTileK>
struct MnMajorTile {
  using Panels = SwizzledPanels<Element, kTileK, kTileMn>;
  static constexpr uint32_t kBytes = Panels::kBytes;
  static constexpr BoxShape kBox = Panels::kBox;
  static constexpr uint32_t kRowRun = max(16 / kBitsOf<Element>, 1);

  static JAX_MMA_DEVICE void load(arch::SmemAddress tile, const arch::TensorMap& map,
                                  const TileSource& source, TileOrigin origin,
                                  arch::SmemAddress barrier) {
    Panels::load(tile, map, source, {origin.mn, origin.k, origin.matrix}, barrier);
  }

  template <uint32_t kThreads>
  static JAX_MMA_DEVICE void clear_from(arch::SmemAddress tile, uint32_t k) {
    Panels::template clear_lines_from<kThreads>(tile, k);
  }

  static JAX_MMA_DEVICE MatrixDescriptor descriptor(arch::SmemAddress start) {
    static_assert(kBitsOf<Element> == 16, "wgmma transposes only 16-bit types");
    return Panels::descriptor(start, Panels::kPanelBytes);
  }

  static JAX_MMA_DEVICE uint32_t offset(uint32_t mn, uint32_t k) {
    return Panels::unswizzled(k, mn);
  }

  template <uint32_t kStride>
  static JAX_MMA_DEVICE RowPairs<Element> read(arch::SmemAddress tile, uint32_t first_row,
                                               uint32_t k) {
    const uint32_t lane = arch::lane_index();
    const auto row = [&](uint32_t half) { return first_row + subtile_row<kRowRun>(half); };
    if constexpr (kBitsOf<Element> == 32) {
      const auto at = [&](uint32_t half, uint32_t next) {
        return arch::load_smem<float>(tile +
                                      Panels::swizzled(k + kStride * (lane % 4) + next, row(half)));
      };
      return {Pair<float>{at(0, 0), at(0, 1)}, Pair<float>{at(1, 0), at(1, 1)}};
    } else {
      const auto words = [&](uint32_t half) {
        return arch::load_matrix_transposed(
            Panels::beyond(tile + line_for<kStride>(row(half)), k, 0));
      };
      const uint32_t upper = words(0) >> row(0) % kRowRun * kBitsOf<Element>;
      return {Pair<Element>{upper},
              Pair<Element>{kRowRun == 1 ? words(1) : upper >> kBitsOf<Element>}};
    }
  }

  struct QuadReader {
    using Codes = Quad<Element, false>;
    static constexpr bool kQuadsAreRows = false;

    JAX_MMA_DEVICE explicit QuadReader(uint32_t first_row) {
      const uint32_t row = first_row + subtile_row<kRowRun>(0), byte = row % kRowRun / 2;
      own = arch::computed_once(line_for<2>(row));
      selector = arch::computed_once(Codes::selector(byte, byte + 2));
    }

    JAX_MMA_DEVICE Codes read(arch::SmemAddress tile, uint32_t rows_on, uint32_t k,
                              uint32_t quad) const {
      const arch::SmemAddress line = Panels::beyond(tile + own, k + 8 * quad, rows_on);
      return Codes::of(arch::load_matrix_transposed(line), 0, selector);
    }

    uint32_t own, selector;
  };

 private:
  // The transposing load gives a thread one 16-bit word of rows from each of two lines. This is
  // the line that the thread names for it.
  template <uint32_t kStride>
  static JAX_MMA_DEVICE uint32_t line_for(uint32_t row) {
    const uint32_t lane = arch::lane_index();
    return Panels::swizzled(kStride * (lane % 8 / 2) + lane % 2,
                            row / (8 * kRowRun) * (8 * kRowRun));
  }
};

// The values of a 2:4 or 6-bit operand, which global memory holds as [block][row][values]. With 16
// bytes in a block that is already wgmma's unswizzled order, and a line of a panel is one long
// contiguous run. The tensor map counts 8-byte words, so that many rows fit the limit of 256
// elements on a box's side.
template <class Element, uint32_t kTileMn, uint32_t kTileK>
struct BlockedTile {
  static constexpr uint32_t kBits = kBitsOf<Element>;
  static constexpr uint32_t kBlockValues = Block<Element>::kValues;
  static constexpr uint32_t kBlockBytes = Block<Element>::kBytes;
  static constexpr uint32_t kLines = kTileK / kBlockValues;
  static constexpr uint32_t kPanelMn = min(kTileMn, kBlockBytes > 16 ? 64 : 128);
  static constexpr uint32_t kLineBytes = kPanelMn * kBlockBytes;
  static constexpr uint32_t kPanelBytes = kLines * kLineBytes;
  static constexpr uint32_t kBytes = kTileMn / kPanelMn * kPanelBytes;
  static constexpr BoxShape kBox{kLineBytes, kLines};
  static constexpr uint32_t kRowRun = 1;
  static_assert(kTileMn % kPanelMn == 0 && kTileK % kBlockValues == 0);

  static JAX_MMA_DEVICE void load(arch::SmemAddress tile, const arch::TensorMap& map,
                                  const TileSource& source, TileOrigin origin,
                                  arch::SmemAddress barrier) {
#pragma unroll
    for (uint32_t panel = 0; panel < kTileMn / kPanelMn; ++panel) {
      const uint32_t word = (origin.mn + panel * kPanelMn) / 8 * kBlockBytes;
      source.load_panel<kLineBytes>(tile + panel * kPanelBytes, map,
                                    {word, origin.k / kBlockValues, origin.matrix}, barrier);
    }
  }

  static JAX_MMA_DEVICE MatrixDescriptor descriptor(arch::SmemAddress start) {
    static_assert(kBlockBytes == 16);
    return {start, kLineBytes, 8 * kBlockBytes, MatrixDescriptor::Swizzle::kNone};
  }

  static JAX_MMA_DEVICE uint32_t offset(uint32_t mn, uint32_t k) {
    return mn / kPanelMn * kPanelBytes + mn % kPanelMn * kBlockBytes +
           k / kBlockValues * kLineBytes;
  }

  template <uint32_t kStride>
  static JAX_MMA_DEVICE RowPairs<Element> read(arch::SmemAddress tile, uint32_t first_row,
                                               uint32_t k) {
    const arch::SmemAddress blocks = tile + offset(first_row, k);
    const uint32_t value = k % kBlockValues + kStride * (arch::lane_index() % 4);
    return {pair_in_block(blocks + subtile_row<kRowRun>(0) * kBlockBytes, value),
            pair_in_block(blocks + subtile_row<kRowRun>(1) * kBlockBytes, value)};
  }

  // A lane's word holds its codes of one row for two wgmmas.
  struct QuadReader {
    using Codes = Quad<Element, false>;
    static constexpr bool kQuadsAreRows = true;

    JAX_MMA_DEVICE explicit QuadReader(uint32_t first_row)
        : own(arch::computed_once(offset(first_row + subtile_row<kRowRun>(0), 0) +
                                  arch::lane_index() % 4 * 4)) {}

    JAX_MMA_DEVICE Codes read(arch::SmemAddress tile, uint32_t rows_on, uint32_t k,
                              uint32_t quad) const {
      const uint32_t word = arch::load_smem<uint32_t>(tile + own + offset(rows_on + 8 * quad, k));
      const uint32_t byte = k % kBlockValues / 16;
      return Codes::of(word, 0, Codes::selector(byte, byte + 2));
    }

    uint32_t own;
  };

 private:
  static JAX_MMA_DEVICE Pair<Element> pair_in_block(arch::SmemAddress block, uint32_t value) {
    if constexpr (kBits == 4) {
      const uint32_t word =
          arch::load_smem<uint32_t>(block + 4 * Block<Element>::word_of_4_bit(value));
      return {word >> Block<Element>::shift_of_4_bit(value)};
    } else if constexpr (kBits == 6) {
      const uint32_t bit = value * kBits;
      const uint32_t low_byte = arch::load_smem<uint8_t>(block + bit / 8);
      const uint32_t high_byte = arch::load_smem<uint8_t>(block + bit / 8 + 1);
      const uint32_t both = (low_byte | high_byte << 8) >> bit % 8;
      return {arch::permute_bytes(both, both >> kBits, 0x0400)};
    } else {
      return load_pair<Element>(block + value * kBits / 8);
    }
  }
};

// The metadata of a 2:4 operand: one 16-bit word for each row and 16 elements of K, pruned ones
// included. The tensor map counts pairs of words, so that a line fits the limit on a box's side.
template <uint32_t kTileMn, uint32_t kTileK>
struct MetadataTile {
  static constexpr uint32_t kRegisterK = 4 * kMetadataWordK;
  // Sixteen rows of padding put the four lines of one register into different banks.
  static constexpr uint32_t kLineBytes = (kTileMn + 16) * sizeof(uint16_t);
  static constexpr uint32_t kLines = kTileK / kMetadataWordK;
  static constexpr uint32_t kBytes = kLines * kLineBytes;
  static constexpr BoxShape kBox{kLineBytes, kLines};

  static JAX_MMA_DEVICE void load(arch::SmemAddress tile, const arch::TensorMap& map,
                                  arch::CachePolicy policy, TileOrigin origin,
                                  arch::SmemAddress barrier) {
    arch::tma_load(tile, map, {origin.mn / 2, origin.k / kMetadataWordK, origin.matrix}, barrier,
                   policy);
  }

  // Returns the thread's metadata register for the 64 elements of K that include `k`.
  //
  // Each of lanes 0 to 7 names a run of eight rows in one line. The transposing load gives lane t
  // of each quad one word from each of the runs that lanes 2t and 2t + 1 name. A 16-bit wgmma wants
  // there word t of the upper and of the lower rows. An 8-bit one wants words t & 2 and (t & 2) + 1
  // of the rows that t & 1 selects.
  template <uint32_t kInstructionK>
  static JAX_MMA_DEVICE uint32_t read(arch::SmemAddress tile, uint32_t first_row, uint32_t k) {
    constexpr bool kEightBit = kInstructionK == kRegisterK;
    const uint32_t run = arch::lane_index() % 8;
    const uint32_t word = kEightBit ? run / 4 * 2 + run % 2 : run / 2;
    const uint32_t half = kEightBit ? run / 2 % 2 : run % 2;
    const uint32_t line = k / kRegisterK * 4 + word;
    const uint32_t row = first_row + subtile_row<1>(half) / 8 * 8;
    return arch::load_matrix_transposed(tile + line * kLineBytes + row * 2) ^ kMetadataFlip;
  }
};

}  // namespace jax_mma
