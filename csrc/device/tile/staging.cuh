// Carries one operand's tiles from global to shared memory through registers, and makes them ready
// for the instruction on the way: transposed, widened, split into parts, or expanded from 2:4.
#pragma once

#include "tile/padded_tiles.cuh"
#include "tile/pieces.cuh"

namespace jax_mma {

// One thread's pieces of a step, on their way.
template <class Shape, uint32_t kExtent, uint32_t kDepth, uint32_t kThreads>
struct HeldPieces : Pieces<Shape, kExtent, kDepth, kThreads> {
  using Source = Pieces<Shape, kExtent, kDepth, kThreads>;
  using Source::Source;
  static constexpr uint32_t kWords = ceil_div(Shape::kBytes, 4);

  template <bool kRagged>
  JAX_MMA_DEVICE void fetch(uint32_t step) {
#pragma unroll
    for (uint32_t i = 0; i < Source::kUnits * Shape::kPerUnit; ++i) {
      const uint32_t unit = i / Shape::kPerUnit, piece = i % Shape::kPerUnit;
      const PieceAddress at = this->template address<kRagged>(step, unit, piece);
      const auto load = [&](uint32_t offset, auto access) {
        return arch::load_global<decltype(access)>(at.base, at.common_offset,
                                                   at.own_offset + offset);
      };
      if constexpr (Shape::kBytes == 2) {
        held[unit][piece] = {load(0, uint16_t{})};
      } else {
        held[unit][piece] = gather_words<kWords>(load);
      }
      if (!this->template present<kRagged>(step, unit, piece)) held[unit][piece] = {};
    }
  }

  Words<kWords> held[Source::kUnits][Shape::kPerUnit];
};

// Operand has: Stored and Element, the types in global and shared memory; kLayout; kExtent; kParts;
// kExpands; the size of a transposed unit, kUnitExtent and kUnitDepth; and Tile, a PaddedTile. Its
// shared memory is each part's Tile, and then any indices.
template <class Operand, uint32_t kDepth, uint32_t kThreads>
class StagedOperand {
  using Stored = typename Operand::Stored;
  using Element = typename Operand::Element;
  using Tile = typename Operand::Tile;
  using IndexTile = PaddedIndexTile<Operand::kExtent, kDepth>;
  using Shape =
      decltype(value_piece<Stored, Operand::kLayout, Operand::kUnitExtent, Operand::kUnitDepth>());
  using Values = HeldPieces<Shape, Operand::kExtent, kDepth, kThreads>;

  static constexpr bool kSparse = Operand::kLayout == Layout::kSparse;
  static constexpr bool kKeepsIndices = kSparse && !Operand::kExpands;
  static constexpr uint32_t kDepthPerValue = kKeepsIndices ? 2 : 1;
  static constexpr uint32_t kStoredValues = Shape::kPerUnit * Shape::kDepth / (kSparse ? 2 : 1);

  // To expand a block, a thread needs that block's own index words. Otherwise it only copies its
  // share, in pieces small enough for every thread to have one: a branch would split the main loop.
  static constexpr uint32_t kIndexWords = Operand::kExtent * kDepth / kIndexWordDepth;
  using IndexShape =
      Either<Operand::kExpands, IndexPiece<1, larger(Shape::kDepth / kIndexWordDepth, 1)>,
             IndexPiece<larger(2, smaller(8, kIndexWords / kThreads))>>;

  struct NoIndices {
    JAX_MMA_DEVICE NoIndices(const PieceArray&, uint32_t, uint32_t) {}
    template <bool kRagged>
    JAX_MMA_DEVICE void fetch(uint32_t) {}
  };
  using Indices =
      Either<kSparse, HeldPieces<IndexShape, Operand::kExtent, kDepth, kThreads>, NoIndices>;

 public:
  JAX_MMA_DEVICE StagedOperand(const OperandArrays& arrays, uint32_t matrix, uint32_t position)
      : values_(arrays.values, matrix, position), indices_(arrays.indices, matrix, position) {}

  template <bool kRagged>
  JAX_MMA_DEVICE void fetch(uint32_t step) {
    values_.template fetch<kRagged>(step);
    indices_.template fetch<kRagged>(step);
  }

  JAX_MMA_DEVICE void store(arch::SharedAddress tile) const {
#pragma unroll
    for (uint32_t unit = 0; unit < Values::kUnits; ++unit) {
      if (!Values::exists(unit)) continue;
      const Place place = Values::place(unit);
      const arch::SharedAddress start =
          tile + Tile::offset(place.position, place.depth / kDepthPerValue);
#pragma unroll
      for (uint32_t position = 0; position < Shape::kExtent; ++position) {
        store_line(start + Tile::offset(position, 0), unit, position);
      }
    }
    if constexpr (kKeepsIndices) {
#pragma unroll
      for (uint32_t unit = 0; unit < Indices::kUnits; ++unit) {
        if (!Indices::exists(unit)) continue;
        const Place place = Indices::place(unit);
        const uint32_t offset =
            Operand::kParts * Tile::kBytes + IndexTile::offset(place.position, place.depth);
        auto words = indices_.held[unit][0];
#pragma unroll
        for (uint32_t i = 0; i < Indices::kWords; ++i) words[i] ^= kIndexFlip;
        store_shared_words(tile + offset, words);
      }
    }
  }

 private:
  // One position of a unit.
  JAX_MMA_DEVICE void store_line(arch::SharedAddress line, uint32_t unit, uint32_t position) const {
    constexpr bool kTransposes = Operand::kLayout == Layout::kTransposed;
    if constexpr (kSame<Stored, Element> && !kTransposes && !Operand::kExpands) {
      store_shared_words(line, values_.held[unit][0]);
    } else if constexpr (kSame<Stored, Element> && kTransposes && kBitsOf<Stored> == 8) {
      // Two neighbouring positions share their pairs, so a word takes two permutations, not three.
      Words<kStoredValues / 4> words;
#pragma unroll
      for (uint32_t i = 0; i < kStoredValues / 4; ++i) {
        words[i] = arch::permute_bytes(stored_pair(unit, position & ~1u, 4 * i).halves,
                                       stored_pair(unit, position & ~1u, 4 * i + 2).halves,
                                       position % 2 ? 0x7531 : 0x6420);
      }
      store_shared_words(line, words);
    } else {
      constexpr uint32_t kPairsPerStored = Operand::kExpands ? 2 : 1;
      Array<Pair<Element>, kStoredValues / 2 * kPairsPerStored> parts[Operand::kParts];
#pragma unroll
      for (uint32_t pair = 0; pair < kStoredValues / 2; ++pair) {
        const auto converted =
            convert_pair<Element, Operand::kParts>(stored_pair(unit, position, 2 * pair));
#pragma unroll
        for (uint32_t part = 0; part < Operand::kParts; ++part) {
          if constexpr (Operand::kExpands) {
            const uint32_t index = (indices_.held[unit][pair / 4][0] ^ kIndexFlip) >> pair % 4 * 4;
            const auto group = expand_group(converted[part], index);
            parts[part][2 * pair] = group[0];
            parts[part][2 * pair + 1] = group[1];
          } else {
            parts[part][pair] = converted[part];
          }
        }
      }
#pragma unroll
      for (uint32_t part = 0; part < Operand::kParts; ++part) {
        store_shared_words(line + part * Tile::kBytes, words_of(parts[part]));
      }
    }
  }

  JAX_MMA_DEVICE Pair<Stored> stored_pair(uint32_t unit, uint32_t position, uint32_t value) const {
    const auto& pieces = values_.held[unit];
    if constexpr (Operand::kLayout == Layout::kTransposed) {
      return pair_across<Stored>(pieces[value], pieces[value + 1], position);
    } else {
      return pair_along<Stored, Operand::kLayout != Layout::kDepthMajor>(pieces[0], value);
    }
  }

  Values values_;
  Indices indices_;
};

}  // namespace jax_mma
