// Which CTA computes which tile of the result, and over which range of K.
#pragma once

#include "common/arithmetic.cuh"

namespace jax_mma {

// Finds an operand's matrix from the result's. Axes run from the innermost outwards; an operand
// that is broadcast along one has stride 0 there.
template <uint32_t kAxes>
struct BatchMap {
  struct {
    uint32_t extent, stride;
  } axes[kAxes];

  JAX_MMA_DEVICE uint32_t matrix(uint32_t batch) const {
    uint32_t index = 0;
#pragma unroll
    for (uint32_t axis = 0; axis + 1 < kAxes; ++axis) {
      index += batch % axes[axis].extent * axes[axis].stride;
      batch /= axes[axis].extent;
    }
    return index + batch * axes[kAxes - 1].stride;
  }
};

// The axis that is cut into groups of tokens. A group's place among those at hand is its batch.
enum class Ragged { kNone, kN, kK };

// An element of the result. A tile is named by its first element.
struct OutputCoord {
  uint32_t batch, m, n;
};

// A CTA's place in its cluster.
struct CtaCoord {
  uint32_t m, n, split;
};

struct Range {
  uint32_t begin, end;
};

// Divides numbers below 2^31 by a multiplication. A real division takes dozens of instructions, and
// several of them would stand between a CTA's start and its first load.
struct Divisor {
  uint32_t value, multiplier, shift;

  JAX_MMA_DEVICE uint32_t quotient(uint32_t number) const {
    return (static_cast<uint32_t>(uint64_t{number} * multiplier >> 32) + number) >> shift;
  }
  JAX_MMA_DEVICE uint32_t remainder(uint32_t number) const {
    return number - quotient(number) * value;
  }
};

// A cluster tile is cluster_m by cluster_n tiles. One cluster computes it, with split_k CTAs for
// each tile, which divide K among them. Clusters take the cluster tiles in turn.
struct Schedule {
  uint32_t m, n;
  // This many iterations of the main loop cover K.
  uint32_t k_iterations;
  uint32_t cluster_m, cluster_n, split_k;
  uint32_t cluster_tiles_m, cluster_tiles_n, cluster_tiles;
  // The result is walked in raster groups, each this many cluster tiles wide along N.
  uint32_t raster_width;
  // The CTAs of a cluster and the splits; the cluster tiles of a matrix and of a raster group; and
  // the widths of a whole raster group and of the last one.
  Divisor by_cluster, by_splits, by_matrix, by_raster, by_width, by_last_width;

  // The CTAs of one split, among which loads are multicast.
  JAX_MMA_DEVICE uint32_t multicast_ctas() const { return cluster_m * cluster_n; }
  JAX_MMA_DEVICE uint32_t cluster_ctas() const { return multicast_ctas() * split_k; }

  JAX_MMA_DEVICE uint32_t rank(CtaCoord cta) const {
    return (cta.split * cluster_n + cta.n) * cluster_m + cta.m;
  }

  // Both sides of a cluster tile are 1 or 2, so shifts and masks replace divisions.
  JAX_MMA_DEVICE CtaCoord cta(uint32_t rank) const {
    const uint32_t above_m = rank >> (cluster_m - 1);
    return {rank & (cluster_m - 1), above_m & (cluster_n - 1), above_m >> (cluster_n - 1)};
  }

  // The CTA's share of a tile's iterations.
  JAX_MMA_DEVICE Range iterations_of(CtaCoord cta, uint32_t iterations) const {
    return {by_splits.quotient(iterations * cta.split),
            by_splits.quotient(iterations * (cta.split + 1))};
  }

  JAX_MMA_DEVICE Range iterations_of(CtaCoord cta) const {
    return iterations_of(cta, k_iterations);
  }

  template <uint32_t kTileM, uint32_t kTileN>
  JAX_MMA_DEVICE OutputCoord tile(uint32_t cluster_tile, CtaCoord cta) const {
    return tile_in_matrix<kTileM, kTileN, /*kAnyWidth=*/false>(
        by_matrix.quotient(cluster_tile), by_matrix.remainder(cluster_tile), cluster_tiles_n, cta);
  }

  // Cluster tiles that run at the same time form a compact rectangle, so they share operands in L2.
  // The matrix is `columns` cluster tiles wide, which is cluster_tiles_n unless kAnyWidth.
  template <uint32_t kTileM, uint32_t kTileN, bool kAnyWidth = true>
  JAX_MMA_DEVICE OutputCoord tile_in_matrix(uint32_t batch, uint32_t in_matrix, uint32_t columns,
                                            CtaCoord cta) const {
    const uint32_t in_raster = by_raster.remainder(in_matrix);
    const uint32_t first_n = by_raster.quotient(in_matrix) * raster_width;
    const uint32_t width = min(raster_width, columns - first_n);
    const uint32_t row = kAnyWidth               ? in_raster / width
                         : width == raster_width ? by_width.quotient(in_raster)
                                                 : by_last_width.quotient(in_raster);
    const uint32_t column = first_n + in_raster - row * width;
    return {batch, (row * cluster_m + cta.m) * kTileM, (column * cluster_n + cta.n) * kTileN};
  }
};

}  // namespace jax_mma
