// How the threads of a CTA divide the reading of an operand's tile from global memory.
//
// In every layout an operand is a grid of vectors: equal runs of contiguous bytes, each of which
// covers kMn by kK elements. A thread reads whole thread tiles. A thread tile is one vector, or a
// few that follow each other along K. Where there would be too few of those, two threads read the
// same block of a 2:4 operand with 4-bit values, and each has one of its kShares as a thread tile.
#pragma once

#include "arch/scheduling.cuh"
#include "common/layouts.cuh"
#include "common/schedule.cuh"

namespace jax_mma {

// The sizes are those of one matrix as it is stored, with any padding.
struct GmemArray {
  const uint8_t* data;
  uint32_t mn, k;
};

template <uint32_t kVectorBytes, uint32_t kVectorMn, uint32_t kVectorK, bool kKIsContiguous,
          uint32_t kVectorsPerThreadTile = 1, uint32_t kSharesOfVector = 1>
struct VectorShape {
  static constexpr uint32_t kBytes = kVectorBytes, kMn = kVectorMn;
  static constexpr uint32_t kWholeK = kVectorK, kK = kVectorK / kSharesOfVector;
  static constexpr uint32_t kPerThreadTile = kVectorsPerThreadTile, kShares = kSharesOfVector;
  static constexpr bool kKMajor = kKIsContiguous;
};

struct OperandArrays {
  GmemArray values, metadata;
};

// What a CTA reads of an operand: the rows from `mn` on, over a stretch of K. That stretch starts
// at a vector's first element.
struct OperandSlice {
  uint32_t matrix, mn;
  Range k;
};

// The vector in which a layout's values are read. In an MN-major operand kMn elements make a
// vector. A thread tile covers kThreadTileK elements along K, or by default one vector.
template <class Stored, Layout kLayout, uint32_t kMn = 128 / kBitsOf<Stored>,
          uint32_t kThreadTileK = 0>
JAX_MMA_DEVICE constexpr auto value_vector() {
  if constexpr (kLayout == Layout::kKMajor) {
    return VectorShape<16, 1, 128 / kBitsOf<Stored>, true>{};
  } else if constexpr (kLayout == Layout::kMnMajor) {
    return VectorShape<kMn * kBitsOf<Stored> / 8, kMn, 1, false, max(kThreadTileK, 1)>{};
  } else {
    constexpr uint32_t kK = Block<Stored>::kValues * (kLayout == Layout::kSparse ? 2 : 1);
    return VectorShape<Block<Stored>::kBytes, 1, kK, false, 1,
                       kThreadTileK ? kK / kThreadTileK : 1>{};
  }
}

template <uint32_t kMn, uint32_t kPerThreadTile = 1>
using MetadataVector = VectorShape<2 * kMn, kMn, kMetadataWordK, false, kPerThreadTile>;

// Stage number `base + further` along K. Where `further` is a constant, stages with the same base
// reuse one 64-bit address calculation.
struct StageNumber {
  uint32_t base, further;
};

// The address `base + own_offset + lines * stride`. Only own_offset differs between threads.
struct VectorAddress {
  const uint8_t* base;
  uint32_t own_offset, lines, stride;
};

// One thread's thread tiles in a tile of kTileMn by kTileK elements, for any stage along K.
//
// A gate's tile has two kMatrices, one after the other. Half of the warps read each, so that a
// thread does just what it would do for a single weight.
template <class Shape, uint32_t kTileMn, uint32_t kTileK, uint32_t kCtaThreads, uint32_t kMatrices>
class ThreadTiles {
  static constexpr uint32_t kMatrixMn = kTileMn / kMatrices, kThreads = kCtaThreads / kMatrices;
  static constexpr uint32_t kCountMn = kMatrixMn / Shape::kMn;
  static constexpr uint32_t kCountK = kTileK / (Shape::kK * Shape::kPerThreadTile);
  static constexpr uint32_t kStageVectors = kTileK / Shape::kWholeK;
  static_assert(kCountMn * Shape::kMn == kMatrixMn && kThreads % arch::kWarpThreads == 0);
  static_assert(kCountK * Shape::kK * Shape::kPerThreadTile == kTileK && kStageVectors > 0);

 public:
  static constexpr uint32_t kThreadTiles = ceil_div(kCountMn * kCountK, kThreads);

  JAX_MMA_DEVICE ThreadTiles(const GmemArray& array, OperandSlice slice)
      : vectors_k_(ceil_div(slice.k.end - slice.k.begin, Shape::kWholeK)) {
    const uint32_t vectors_mn = array.mn / Shape::kMn,
                   all_vectors_k = ceil_div(array.k, Shape::kWholeK);
    const uint32_t first = slice.mn / Shape::kMn;
    const uint32_t mn_stride = Shape::kBytes * (Shape::kKMajor ? all_vectors_k : 1);
    k_stride_ = Shape::kBytes * (Shape::kKMajor ? 1 : vectors_mn);
    matrix_bytes_ = uint64_t{vectors_mn} * all_vectors_k * Shape::kBytes;
    start_ = array.data + slice.matrix * matrix_bytes_ + uint64_t{first} * mn_stride +
             uint64_t{slice.k.begin / Shape::kWholeK} * k_stride_;
#pragma unroll
    for (uint32_t thread_tile = 0; thread_tile < kThreadTiles; ++thread_tile) {
      // Results past the edge are never stored, so reading the last vector in place of those beyond
      // it is harmless, and saves a bounds check in the main loop.
      const uint32_t index_mn = min(coord(thread_tile).mn / Shape::kMn, vectors_mn - 1 - first);
      offsets_[thread_tile] =
          index_mn * mn_stride + coord(thread_tile).k / Shape::kWholeK * k_stride_;
    }
  }

  // A small tile has fewer thread tiles than there are threads. The spare threads read one again,
  // and must not store it.
  static JAX_MMA_DEVICE bool exists(uint32_t thread_tile) {
    return (thread_tile + 1) * kThreads <= kCountMn * kCountK ||
           number(thread_tile) < kCountMn * kCountK;
  }

  // A thread tile's first element lies at the sum of these two, since all counts are powers of two.
  // The second is a constant.
  static JAX_MMA_DEVICE Coord thread_coord() {
    const Coord in_matrix = coord_of(arch::thread_index() % kThreads);
    return {arch::thread_index() / kThreads % kMatrices * kMatrixMn + in_matrix.mn, in_matrix.k};
  }
  static JAX_MMA_DEVICE Coord thread_tile_coord(uint32_t thread_tile) {
    return coord_of(thread_tile * kThreads);
  }

  static JAX_MMA_DEVICE uint32_t share(uint32_t thread_tile) {
    return coord(thread_tile).k / Shape::kK % Shape::kShares;
  }

  // Whether a vector lies inside the slice. Only the last iteration can reach past its end.
  template <bool kChecksBounds>
  JAX_MMA_DEVICE bool present(StageNumber stage, uint32_t thread_tile, uint32_t vector) const {
    const uint32_t k = (stage.base + stage.further) * kTileK + coord(thread_tile).k;
    return !kChecksBounds || k / Shape::kWholeK + vector < vectors_k_;
  }

  // An operand's parts are successive matrices.
  JAX_MMA_DEVICE VectorAddress address(StageNumber stage, uint32_t thread_tile, uint32_t vector,
                                       uint32_t part = 0) const {
    const uint8_t* base = arch::as_base(start_ + part * matrix_bytes_ +
                                        uint64_t{stage.base * kStageVectors} * k_stride_);
    return {base, offsets_[thread_tile], stage.further * kStageVectors + vector, k_stride_};
  }

  // If `condition` holds, every address is from now on that of the tile's first vector.
  JAX_MMA_DEVICE void clamp_addresses_if(bool condition) {
    k_stride_ = arch::same_in_all_lanes(condition ? 0 : k_stride_);
#pragma unroll
    for (uint32_t thread_tile = 0; thread_tile < kThreadTiles; ++thread_tile) {
      offsets_[thread_tile] = condition ? 0 : offsets_[thread_tile];
    }
  }

 private:
  // Neighbouring threads read neighbouring memory, unless the thread tile will be transposed. In
  // that case they write neighbouring smem, and together they still read whole cache lines.
  static JAX_MMA_DEVICE Coord coord_of(uint32_t number) {
    constexpr bool kKFirst = Shape::kKMajor || (Shape::kPerThreadTile > 1 && Shape::kMn > 1);
    const uint32_t index_mn = kKFirst ? number / kCountK : number;
    const uint32_t index_k = kKFirst ? number : number / kCountMn;
    return {index_mn % kCountMn * Shape::kMn,
            index_k % kCountK * Shape::kK * Shape::kPerThreadTile};
  }

  static JAX_MMA_DEVICE Coord coord(uint32_t thread_tile) { return coord_of(number(thread_tile)); }

  static JAX_MMA_DEVICE uint32_t number(uint32_t thread_tile) {
    return thread_tile * kThreads + arch::thread_index() % kThreads;
  }

  const uint8_t* start_;
  uint64_t matrix_bytes_;
  uint32_t vectors_k_, k_stride_;
  uint32_t offsets_[kThreadTiles];
};

}  // namespace jax_mma
