// Carries one operand's tiles from global memory to smem through registers, and makes them ready
// for the instruction on the way: transposed, widened, adjusted, split into parts, or expanded from
// 2:4.
#pragma once

#include "warp_mma/scaled_codes.cuh"
#include "warp_mma/stage.cuh"
#include "warp_mma/thread_tiles.cuh"

namespace jax_mma {

// The thread tiles of a stage that one thread holds in registers. Those of each part follow those
// of the part before.
template <class Shape, class Operand, uint32_t kTileK, uint32_t kThreads, uint32_t kParts = 1>
struct HeldThreadTiles
    : ThreadTiles<Shape, Operand::kTileMn, kTileK, kThreads, Operand::kMatrices> {
  using Source = ThreadTiles<Shape, Operand::kTileMn, kTileK, kThreads, Operand::kMatrices>;
  using Source::Source;
  static constexpr uint32_t kWords = ceil_div(Shape::kBytes, 4),
                            kHeld = kParts * Source::kThreadTiles;
  using ThreadTile = Array<Words<kWords>, Shape::kPerThreadTile>;

  template <bool kChecksBounds>
  JAX_MMA_DEVICE void fetch(StageNumber stage) {
#pragma unroll
    for (uint32_t i = 0; i < kHeld; ++i) {
      fetch<kChecksBounds>(stage, i);
    }
  }

  template <bool kChecksBounds>
  JAX_MMA_DEVICE void fetch(StageNumber stage, uint32_t i) {
    const uint32_t thread_tile = i % Source::kThreadTiles, part = i / Source::kThreadTiles;
#pragma unroll
    for (uint32_t vector = 0; vector < Shape::kPerThreadTile; ++vector) {
      held[i][vector] = {};
      if (!this->template present<kChecksBounds>(stage, thread_tile, vector)) continue;
      const VectorAddress at = this->address(stage, thread_tile, vector, part);
      const auto load = [&](uint32_t offset, auto access) {
        return arch::load_global<decltype(access)>(at.base, at.own_offset + offset, at.lines,
                                                   at.stride);
      };
      if constexpr (Shape::kBytes == 2) {
        held[i][vector] = {load(0, uint16_t{})};
      } else {
        held[i][vector] = gather_words<kWords>(load);
      }
    }
  }

  ThreadTile held[kHeld];
};

template <class Config, class ScaleTile>
using CodeTableOf = conditional_t<ScaleTile::kScalesCodes, typename Config::CodeTable, NoCodeTable>;

// Operand has these members:
//   Stored, Element              are the types in global memory and in smem.
//   kLayout, kTileMn, kParts     describe the operand and its tile.
//   kMatrices                    is 2 if a gate's two weights share the tile, and otherwise 1.
//   kExpands                     says whether a 2:4 operand is made dense.
//   kThreadTileMn, kThreadTileK  give the size of a thread tile.
//   Tile                         is the SmemTile of one part.
// The operand's smem holds each part's Tile, and then any metadata. ScaleTile is its SmemScaleTile.
// The table is a base class, so that an empty one takes no room.
template <class Config, class Operand, class ScaleTile>
class StagedOperand : CodeTableOf<Config, ScaleTile> {
  static constexpr uint32_t kTileK = Config::kTileK, kThreads = Config::kThreads;
  using Stored = typename Operand::Stored;
  using Element = typename Operand::Element;
  using Tile = typename Operand::Tile;
  using MetadataTile = SmemMetadataTile<Operand::kTileMn, kTileK>;
  using Shape = decltype(value_vector<Stored, Operand::kLayout, Operand::kThreadTileMn,
                                      Operand::kThreadTileK>());

  // An operand that needs no conversion has been split into its parts already.
  static constexpr bool kConverts = !is_same_v<Stored, Element>;
  static constexpr uint32_t kStoredParts = kConverts ? 1 : Operand::kParts;
  static constexpr uint32_t kMadeParts = Operand::kParts / kStoredParts;
  using Values = HeldThreadTiles<Shape, Operand, kTileK, kThreads, kStoredParts>;

  static constexpr bool kTransposes = Operand::kLayout == Layout::kMnMajor;
  static constexpr bool kSparse = Operand::kLayout == Layout::kSparse;
  static constexpr bool kKeepsMetadata = kSparse && !Operand::kExpands;

  // A line holds a thread tile's elements at one m or n.
  static constexpr uint32_t kLineK = Shape::kPerThreadTile * Shape::kK, kPairK = kSparse ? 4 : 2;
  static constexpr uint32_t kLinePairs = kLineK / kPairK;
  static constexpr bool kByPairs = kConverts || Operand::kExpands;

  using Adjustment = typename ScaleTile::Adjustment;
  static constexpr uint32_t kLineIntervals = ceil_div(kLineK, ScaleTile::kIntervalK);
  static_assert(!Adjustment::kIsNeeded || (kConverts && ScaleTile::kIntervalK % kPairK == 0));

  using CodeTable = CodeTableOf<Config, ScaleTile>;
  static constexpr bool kLooksUp = !is_same_v<CodeTable, NoCodeTable>;

  // Where pairs must be converted or expanded, each pair is a staging op of its own. With a table,
  // an interval has the ops that fill it, and one for every two pairs. Otherwise each line is one.
  static constexpr uint32_t kIntervalLookUps = kLinePairs / kLineIntervals / 2;
  static constexpr uint32_t kIntervalOps = CodeTable::kFillOps + kIntervalLookUps;
  static constexpr uint32_t kLineOps = kLooksUp   ? kLineIntervals * kIntervalOps
                                       : kByPairs ? kLinePairs
                                                  : 1;
  static constexpr uint32_t kThreadTileOps = Shape::kMn * kLineOps;

  // One word for each row and interval of all that is held.
  template <class Word>
  using RowWords = Array<Word, Shape::kMn>[Values::kHeld][kLineIntervals];

  // To expand a block, a thread needs that block's own metadata words. Otherwise it only copies
  // metadata, in vectors small enough for every thread to have one, since a branch would split the
  // main loop.
  static constexpr uint32_t kMetadataWords = Operand::kTileMn * kTileK / kMetadataWordK;
  using MetadataShape =
      conditional_t<Operand::kExpands, MetadataVector<1, max(Shape::kK / kMetadataWordK, 1)>,
                    MetadataVector<max(1, min(8, kMetadataWords / kThreads))>>;
  // This is unused for a dense operand, whose stage may cover less of K than a metadata word does.
  using Metadata =
      HeldThreadTiles<MetadataShape, Operand, kSparse ? kTileK : kMetadataWordK, kThreads>;

 public:
  JAX_MMA_DEVICE StagedOperand(const OperandArrays& arrays, OperandSlice slice)
      : values_(arrays.values, {slice.matrix * kStoredParts, slice.mn, slice.k}),
        metadata_(arrays.metadata, slice) {}

  template <bool kChecksBounds>
  JAX_MMA_DEVICE void fetch(StageNumber stage) {
    values_.template fetch<kChecksBounds>(stage);
    if constexpr (kSparse) metadata_.template fetch<kChecksBounds>(stage);
  }

  JAX_MMA_DEVICE void clamp_addresses_if(bool condition) {
    values_.clamp_addresses_if(condition);
    metadata_.clamp_addresses_if(condition);
  }

  // Reads the adjustments of all that is held at once, so that a stage waits for them only once.
  JAX_MMA_DEVICE void load_adjustments(arch::SmemAddress stage) {
    if constexpr (Adjustment::kIsNeeded)
      load_rows<Adjustment>(adjustments_, stage, ScaleTile::adjustment_offset(0, 0));
    if constexpr (ScaleTile::kScalesCodes)
      load_rows<float>(factors_, stage, ScaleTile::factor_offset(0, 0));
  }

  // Does one range of the ops that store what is held to `tile`. If kFetches, each thread tile is
  // replaced from stage `next` once it is stored. A thread's only thread tile takes the whole stage
  // to store, so its successor is requested at the start.
  template <class OpRange, bool kFetches>
  JAX_MMA_DEVICE void store_and_prefetch(arch::SmemAddress tile, StageNumber next) {
    OpRange::template of<Values::kHeld * kThreadTileOps>([&](auto op) {
      constexpr uint32_t kHeld = op / kThreadTileOps;
      constexpr uint32_t kInThreadTile = op % kThreadTileOps;
      if constexpr (kInThreadTile == 0) {
        current_ = values_.held[kHeld];
        if constexpr (Shape::kShares > 1 && !kLooksUp) keep_share(Values::share(kHeld));
        if constexpr (Operand::kExpands) current_metadata_ = metadata_.held[kHeld];
      }
      constexpr uint32_t kLine = kInThreadTile / kLineOps, kInLine = kInThreadTile % kLineOps;
      constexpr uint32_t kFetchingOp = Values::kHeld == 1 ? 0 : kThreadTileOps - 1;
      if constexpr (kLooksUp) {
        fill_or_look_up<kInLine>(kHeld);
      } else if constexpr (kByPairs) {
        keep_pair(kInLine, converted(kHeld, kLine, kInLine));
      }
      if constexpr (kInLine == kLineOps - 1) store_line(tile, kHeld, kLine);
      if constexpr (kFetches && kInThreadTile == kFetchingOp) {
        values_.template fetch</*kChecksBounds=*/false>(next, kHeld);
        if constexpr (Operand::kExpands)
          metadata_.template fetch</*kChecksBounds=*/false>(next, kHeld);
      }
    });
    if constexpr (kKeepsMetadata) {
      OpRange::template of<Metadata::kThreadTiles>([&](auto thread_tile) {
        store_metadata(tile + Operand::kParts * Tile::kBytes, thread_tile);
        if constexpr (kFetches)
          metadata_.template fetch</*kChecksBounds=*/false>(next, thread_tile);
      });
    }
  }

 private:
  // Moves the share's values to where the block's first ones lie.
  JAX_MMA_DEVICE void keep_share(uint32_t share) {
    static_assert(kSparse && kBitsOf<Stored> == 4 && kByPairs);
    const uint32_t shift = Block<Stored>::shift_of_4_bit(share * 2 * kLinePairs);
#pragma unroll
    for (uint32_t word = 0; word < Values::kWords; ++word) current_[0][word] >>= shift;
  }

  // The rows of a thread tile are neighbours, and share loads.
  template <class Word>
  static JAX_MMA_DEVICE void load_rows(RowWords<Word>& words, arch::SmemAddress stage,
                                       uint32_t array_offset) {
    const Coord own = Values::thread_coord();
    const uint32_t own_offset = ScaleTile::offset(own.k / ScaleTile::kIntervalK, own.mn);
#pragma unroll
    for (uint32_t i = 0; i < Values::kHeld * kLineIntervals; ++i) {
      const uint32_t held = i / kLineIntervals, in_line = i % kLineIntervals;
      const Coord common = Values::thread_tile_coord(held);
      const arch::SmemAddress first = LinearAddressing::address(
          stage, own_offset,
          array_offset + ScaleTile::offset(common.k / ScaleTile::kIntervalK + in_line, common.mn));
      words[held][in_line] = arch::bit_cast<Array<Word, Shape::kMn>>(
          gather_words<Shape::kMn>([&](uint32_t offset, auto access) {
            return arch::load_smem<decltype(access)>(first + offset);
          }));
    }
  }

  JAX_MMA_DEVICE Array<Pair<Element>, kMadeParts> converted(uint32_t held, uint32_t mn,
                                                            uint32_t pair) const {
    const uint32_t interval = pair * kPairK / ScaleTile::kIntervalK;
    Adjustment adjustment = {};
    if constexpr (Adjustment::kIsNeeded) adjustment = adjustments_[held][interval][mn];
    if constexpr (ScaleTile::kScalesCodes) {
      return {
          scaled_codes<Config>(stored_pair(mn, pair), {adjustment, factors_[held][interval][mn]})};
    } else {
      return convert_pair<Element, kMadeParts>(stored_pair(mn, pair), adjustment);
    }
  }

  template <uint32_t kInLine>
  JAX_MMA_DEVICE void fill_or_look_up(uint32_t held) {
    static_assert(Shape::kMn == 1 && !kTransposes && !Adjustment::kIsNeeded);
    constexpr uint32_t kInterval = kInLine / kIntervalOps, kOp = kInLine % kIntervalOps;
    if constexpr (kOp < CodeTable::kFillOps) {
      CodeTable::fill(kOp, factors_[held][kInterval][0]);
    } else {
      constexpr uint32_t kPair = 2 * (kInterval * kIntervalLookUps + kOp - CodeTable::kFillOps);
      const auto pairs = CodeTable::look_up(
          nibbles_from_k_run<Stored, kSparse>(current_[0], 2 * kPair, Values::share(held)));
      keep_pair(kPair, {pairs[0]});
      keep_pair(kPair + 1, {pairs[1]});
    }
  }

  // Expansion comes after conversion, so that a pruned position gets no zero point.
  JAX_MMA_DEVICE void keep_pair(uint32_t pair, const Array<Pair<Element>, kMadeParts>& parts) {
#pragma unroll
    for (uint32_t part = 0; part < kMadeParts; ++part) {
      if constexpr (Operand::kExpands) {
        const uint32_t word = current_metadata_[pair / 4][0] ^ kMetadataFlip;
        const uint32_t index = word >> (pair % 4 * 4);
        const auto quad = expand_quad(parts[part], index);
        line_[part][2 * pair] = quad[0];
        line_[part][2 * pair + 1] = quad[1];
      } else {
        line_[part][pair] = parts[part];
      }
    }
  }

  JAX_MMA_DEVICE void store_line(arch::SmemAddress tile, uint32_t held, uint32_t mn) const {
    const uint32_t thread_tile = held % Values::kThreadTiles;
    if (!Values::exists(thread_tile)) return;
    const auto stored = [](Coord coord, uint32_t further) {
      return Coord{coord.mn + further, coord.k / (kKeepsMetadata ? 2 : 1)};
    };
#pragma unroll
    for (uint32_t part = 0; part < kMadeParts; ++part) {
      Tile::store(tile + (held / Values::kThreadTiles + part) * Tile::kBytes,
                  stored(Values::thread_coord(), 0),
                  stored(Values::thread_tile_coord(thread_tile), mn), words_of_line(mn, part));
    }
  }

  JAX_MMA_DEVICE auto words_of_line(uint32_t mn, uint32_t part) const {
    if constexpr (kByPairs) {
      return words_of(line_[part]);
    } else if constexpr (!kTransposes) {
      return current_[0];
    } else if constexpr (kBitsOf<Stored> == 8) {
      // Two neighbouring lines share their pairs, so a word takes two permutations, not three.
      Words<kLinePairs / 2> words;
#pragma unroll
      for (uint32_t i = 0; i < kLinePairs / 2; ++i) {
        words[i] =
            arch::permute_bytes(stored_pair(mn & ~1u, 2 * i).halves,
                                stored_pair(mn & ~1u, 2 * i + 1).halves, mn % 2 ? 0x7531 : 0x6420);
      }
      return words;
    } else {
      Array<Pair<Element>, kLinePairs> pairs;
#pragma unroll
      for (uint32_t pair = 0; pair < kLinePairs; ++pair) {
        pairs[pair] = stored_pair(mn, pair);
      }
      return words_of(pairs);
    }
  }

  JAX_MMA_DEVICE Pair<Stored> stored_pair(uint32_t mn, uint32_t pair) const {
    if constexpr (kTransposes) {
      return pair_from_mn_runs<Stored>(current_[2 * pair], current_[2 * pair + 1], mn);
    } else {
      return pair_from_k_run<Stored, Operand::kLayout != Layout::kKMajor>(current_[0], 2 * pair);
    }
  }

  JAX_MMA_DEVICE void store_metadata(arch::SmemAddress tile, uint32_t thread_tile) const {
    if (!Metadata::exists(thread_tile)) return;
    const arch::SmemAddress address =
        MetadataTile::address(tile, MetadataTile::offset(Metadata::thread_coord()),
                              MetadataTile::offset(Metadata::thread_tile_coord(thread_tile)));
    auto words = metadata_.held[thread_tile][0];
#pragma unroll
    for (uint32_t i = 0; i < Metadata::kWords; ++i) words[i] ^= kMetadataFlip;
    if constexpr (MetadataShape::kBytes == 2) {
      arch::store_smem(address, static_cast<uint16_t>(words[0]));
    } else {
      arch::store_smem(address, words);
    }
  }

  Values values_;
  Metadata metadata_;
  RowWords<Adjustment> adjustments_;
  RowWords<float> factors_;
  // These hold the thread tile and the line that the staging ops are working on.
  typename Values::ThreadTile current_;
  typename Metadata::ThreadTile current_metadata_;
  Array<Pair<Element>, Operand::kExpands ? 2 * kLinePairs : kLinePairs> line_[kMadeParts];
};

}  // namespace jax_mma
