// A task's running sums.
#pragma once

#include "tile.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {

// They lie as [tile of rows, token, vector]. In the result itself tokens are often a power of two
// apart, and would evict each other from the cache.
struct Totals {
  Task task;
  Words* storage;

  int64_t tile_stride() const { return task.tokens.size() * kTileVectors; }

  void clear() const {
    std::fill_n(storage, ceil_div(task.rows.size(), kTileRows) * tile_stride(), Words{});
  }

  Words* at(int64_t token, int64_t row) const {
    const uint64_t vector = uint64_t(row - task.rows.begin) / kLanes;
    return storage + vector / kTileVectors * tile_stride() +
           (token - task.tokens.begin) * kTileVectors + vector % kTileVectors;
  }
};

// Fills the totals with the sums over all of K.
using Summation = void (*)(const Product&, const Totals&, bool with_headroom);

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
