// How TMA and wgmma arrange a matrix in smem, and how wgmma arranges its accumulator.
#pragma once

#include "arch/tma.cuh"
#include "arch/warpgroup.cuh"
#include "common/numbers.cuh"
#include "common/swizzle.cuh"

namespace jax_mma {

// This is the widest swizzle. Its pattern repeats every eight lines, so tiles are aligned to that.
constexpr uint32_t kSwizzleBytes = 128;
constexpr uint32_t kTileAlignment = 8 * kSwizzleBytes;

// The box that one TMA copy moves, before a multicast pair halves its lines.
struct BoxShape {
  uint32_t line_bytes, lines;

  JAX_MMA_DEVICE constexpr bool is(uint32_t other_line_bytes, uint32_t other_lines) const {
    return line_bytes == other_line_bytes && lines == other_lines;
  }
};

// What wgmma takes in place of a pointer to an operand in shared memory.
class MatrixDescriptor {
 public:
  enum class Swizzle : uint32_t { kNone = 0, k128Bytes = 1 };

  JAX_MMA_DEVICE MatrixDescriptor(arch::SmemAddress start, uint32_t leading_bytes,
                                  uint32_t stride_bytes, Swizzle swizzle)
      : low_(field(start) | field(leading_bytes) << 16),
        high_(field(stride_bytes) | static_cast<uint32_t>(swizzle) << 30) {}

  // Shared memory is too small for the sum to carry out of the address field.
  JAX_MMA_DEVICE uint64_t advanced(uint32_t bytes) const {
    return uint64_t{high_} << 32 | (low_ + bytes / 16);
  }

 private:
  // The mask also drops the CTA's rank from an address.
  static JAX_MMA_DEVICE uint32_t field(uint32_t bytes) { return (bytes & 0x3FFFF) >> 4; }

  uint32_t low_, high_;
};

// How a CTA loads one operand. If a pair of CTAs needs the same tile, each of them
// fetches half of every panel's lines and multicasts that half to both.
struct TileSource {
  arch::CachePolicy policy;
  bool shared_by_pair;
  uint32_t first_line;  // of this CTA's half
  uint16_t pair_ranks;

  template <uint32_t kLineBytes>
  JAX_MMA_DEVICE void load_panel(arch::SmemAddress panel, const arch::TensorMap& map,
                                 arch::BoxOrigin origin, arch::SmemAddress barrier) const {
    if (shared_by_pair) {
      origin.line += first_line;
      arch::tma_load_multicast(panel + first_line * kLineBytes, map, origin, barrier, pair_ranks,
                               policy);
    } else {
      arch::tma_load(panel, map, origin, barrier, policy);
    }
  }
};

// A dense matrix in smem, cut into panels whose swizzled lines have up to 128 bytes. A line runs
// along the contiguous axis, and an element's place in it is called its column.
template <class Element, uint32_t kLines, uint32_t kColumns>
struct SwizzledPanels {
  static constexpr uint32_t kBits = kBitsOf<Element>;
  static constexpr uint32_t kLineBytes = min(kColumns * kBits / 8, kSwizzleBytes);
  static constexpr uint32_t kPanelColumns = kLineBytes * 8 / kBits;
  static constexpr uint32_t kPanelBytes = kLines * kLineBytes;
  static constexpr uint32_t kBytes = kColumns / kPanelColumns * kPanelBytes;
  static constexpr BoxShape kBox{kLineBytes, kLines};
  static_assert(kColumns % kPanelColumns == 0 && kLines % 8 == 0);

  static JAX_MMA_DEVICE void load(arch::SmemAddress tile, const arch::TensorMap& map,
                                  const TileSource& source, arch::BoxOrigin origin,
                                  arch::SmemAddress barrier) {
    constexpr uint32_t kColumnsPerMapElement = kBits == 4 ? 2 : 1;
#pragma unroll
    for (uint32_t panel = 0; panel < kColumns / kPanelColumns; ++panel) {
      const uint32_t column = (origin.column + panel * kPanelColumns) / kColumnsPerMapElement;
      source.load_panel<kLineBytes>(tile + panel * kPanelBytes, map,
                                    {column, origin.line, origin.matrix}, barrier);
    }
  }

  // The first kThreads threads of the CTA fill the lines from `first` on with zeros. A swizzle
  // moves nothing out of its line.
  template <uint32_t kThreads>
  static JAX_MMA_DEVICE void clear_lines_from(arch::SmemAddress tile, uint32_t first) {
    constexpr uint32_t kStep = sizeof(Words<4>);
#pragma unroll 1
    for (uint32_t at = first * kLineBytes + arch::thread_index() * kStep; at < kPanelBytes;
         at += kThreads * kStep) {
#pragma unroll
      for (uint32_t panel = 0; panel < kBytes; panel += kPanelBytes) {
        arch::store_smem(tile + panel + at, Words<4>{});
      }
    }
  }

  static JAX_MMA_DEVICE uint32_t unswizzled(uint32_t line, uint32_t column) {
    return column / kPanelColumns * kPanelBytes + line * kLineBytes +
           column % kPanelColumns * kBits / 8;
  }

  static JAX_MMA_DEVICE uint32_t swizzled(uint32_t line, uint32_t column) {
    return swizzle<kLineBytes>(unswizzled(line, column));
  }

  // The address of the element that lies `lines` and `columns` beyond the one at `own`, a thread's
  // swizzled address. Those two are constants, and share no bits with the thread's line and column,
  // so at most one instruction remains of the swizzle.
  static JAX_MMA_DEVICE arch::SmemAddress beyond(arch::SmemAddress own, uint32_t lines,
                                                 uint32_t columns) {
    const uint32_t offset = unswizzled(lines, columns);
    const uint32_t flipped = swizzle<kLineBytes>(offset) & (kLineBytes - 16);
    return (own ^ flipped) + (offset & ~(kLineBytes - 16));
  }

  // The distance between panels matters only where one instruction reads across them.
  static JAX_MMA_DEVICE MatrixDescriptor descriptor(arch::SmemAddress start,
                                                    uint32_t panel_distance) {
    static_assert(kLineBytes == kSwizzleBytes);
    return {start, panel_distance, 8 * kLineBytes, MatrixDescriptor::Swizzle::k128Bytes};
  }
};

// One wgmma computes a subtile of this many rows.
constexpr uint32_t kSubtileM = 64;

// A thread holds accumulator values of two rows. This says which of the two `value` is in.
JAX_MMA_DEVICE constexpr uint32_t accumulator_half(uint32_t value) { return value / 2 % 2; }

JAX_MMA_DEVICE uint32_t accumulator_column(uint32_t value) {
  return value / 4 * 8 + arch::lane_index() % 4 * 2 + value % 2;
}

// Which row of the subtile a thread's `half` stands for. wgmma's own order has kRun = 1: each warp
// takes 16 rows, and a thread's two are eight apart. An A that passes through registers may assign
// its rows differently, so that the kRun neighbours in one 16-bit word stay in the same lane.
template <uint32_t kRun>
JAX_MMA_DEVICE uint32_t subtile_row(uint32_t half, uint32_t thread = arch::thread_index()) {
  const uint32_t warp = thread % arch::kWarpgroupThreads / arch::kWarpThreads;
  // The warpgroup holds eight sets of eight rows, and kRun successive sets are interleaved.
  const uint32_t set = 2 * warp + half;
  return set / kRun * 8 * kRun + thread % arch::kWarpThreads / 4 * kRun + set % kRun;
}

}  // namespace jax_mma
