// The patterns in which NVIDIA's mma and wgmma spread a matrix over threads and registers (PTX ISA,
// "Register Fragments").
#pragma once

#include <cstdint>

#include "numbers.h"

namespace jax_mma::emulator {

constexpr uint32_t kWarpThreads = 32;
constexpr uint32_t kWarpgroupWarps = 4;
constexpr uint32_t kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;

struct Position {
  uint32_t row, column;
};

// Each warp has 16 rows. A quad of four lanes shares two of them, eight apart.
constexpr uint32_t fragment_row(uint32_t thread, uint32_t lower) {
  return 16 * (thread / kWarpThreads) + thread % kWarpThreads / 4 + 8 * lower;
}

constexpr Position accumulator_position(uint32_t thread, uint32_t value) {
  return {fragment_row(thread, value / 2 % 2), 8 * (value / 4) + 2 * (thread % 4) + value % 2};
}

// The columns of a sparse A count stored elements.
constexpr Position a_position(Type type, uint32_t thread, uint32_t element) {
  const uint32_t run = per_register(type), word = element / run;
  return {fragment_row(thread, word % 2), run * (thread % 4 + 4 * (word / 2)) + element % run};
}

// Whether the selector has the instruction read this thread's metadata.
constexpr bool supplies_metadata(Type type, uint32_t thread, uint32_t selector) {
  return bytes_of(type) == 1 || thread % 4 / 2 == selector;
}

// The group that a nibble of metadata describes. Columns count groups.
constexpr Position metadata_position(Type type, uint32_t thread, uint32_t nibble) {
  if (bytes_of(type) == 1) return {fragment_row(thread, thread % 2), 8 * (thread % 4 / 2) + nibble};
  return {fragment_row(thread, nibble / 4), 4 * (thread % 2) + nibble % 4};
}

}  // namespace jax_mma::emulator
