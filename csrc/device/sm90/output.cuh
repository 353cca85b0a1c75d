// Carries a warpgroup's results from registers to global memory, a chunk at a time. With split-K
// the accumulators of several CTAs are first added up.
#pragma once

#include "arch/cluster.cuh"
#include "arch/tma.cuh"
#include "arch/warpgroup.cuh"
#include "common/schedule.cuh"
#include "sm90/layouts.cuh"

namespace jax_mma {

struct OutputArray {
  void* data;
  // TMA can store the result only if its lines are multiples of 16 bytes.
  uint32_t aligned;
};

// A chunk is a few columns of one subtile. It is staged in smem in the result's own order, which is
// where any transposition happens, and leaves from there while the next chunk is computed.
template <class Element, uint32_t kTileN, bool kMMajor, uint32_t kRowRun, uint32_t kBuffers>
class OutputWriter {
  static constexpr uint32_t kElementBytes = sizeof(Element);

 public:
  static constexpr uint32_t kChunkN = min(kTileN, kElementBytes == 4 ? 16 : 32);
  // Each thread holds this many values of a chunk.
  static constexpr uint32_t kChunkValues = kChunkN / 2;
  static constexpr uint32_t kChunkBytes =
      round_up(kSubtileM * kChunkN * kElementBytes, kTileAlignment);
  static constexpr uint32_t kBytes = kBuffers * kChunkBytes;
  static_assert(kBuffers >= 2 && kTileN % kChunkN == 0);

  static constexpr uint32_t kLines = kMMajor ? kChunkN : kSubtileM;
  static constexpr uint32_t kColumns = kMMajor ? kSubtileM : kChunkN;
  using Panels = SwizzledPanels<Element, kLines, kColumns>;
  static constexpr BoxShape kBox = Panels::kBox;

  JAX_MMA_DEVICE OutputWriter(const arch::TensorMap& map, const OutputArray& array,
                              const Schedule& schedule, arch::SmemAddress buffers,
                              uint32_t barrier_id)
      : map_(map), array_(array), schedule_(schedule), buffers_(buffers), barrier_id_(barrier_id) {}

  // The warpgroup calls this with a chunk in the accumulator's layout. It is stored up to `end_n`,
  // which is the result's edge unless kEndsAtGroup.
  template <bool kEndsAtGroup, class Value>
  JAX_MMA_DEVICE void write(const Value (&values)[kChunkValues], OutputCoord origin,
                            uint32_t end_n) {
    const arch::SmemAddress buffer = buffers_ + next_buffer_ * kChunkBytes;
    next_buffer_ = next_buffer_ + 1 == kBuffers ? 0 : next_buffer_ + 1;

    store_to_smem(buffer, values);
    arch::fence_async_proxy();
    // Waiting here for the buffer of the next chunk lets one barrier serve both hand-overs.
    if (thread() == 0) arch::tma_store_wait_read<kBuffers - 2>();
    arch::sync_threads(barrier_id_, arch::kWarpgroupThreads);

    const arch::BoxOrigin box = kMMajor ? arch::BoxOrigin{origin.m, origin.n, origin.batch}
                                        : arch::BoxOrigin{origin.n, origin.m, origin.batch};
    if (!array_.aligned) {
      copy_by_threads<Element>(buffer, box, end_n);
    } else if (kEndsAtGroup && origin.n + kChunkN > end_n) {
      copy_by_threads<arch::Words4>(buffer, box, end_n);
      // The wait above counts on one group of stores for each chunk.
      if (thread() == 0) arch::tma_store_commit();
    } else if (thread() == 0) {
      copy_by_tma(buffer, box);
    }
  }

  // Shared memory must outlive the stores that read it.
  JAX_MMA_DEVICE void finish() const {
    if (thread() == 0) arch::tma_store_wait_read<0>();
  }

 private:
  static JAX_MMA_DEVICE uint32_t thread() { return arch::thread_index() % arch::kWarpgroupThreads; }

  static JAX_MMA_DEVICE uint32_t offset(uint32_t m, uint32_t n) {
    return kMMajor ? Panels::swizzled(n, m) : Panels::swizzled(m, n);
  }

  template <class Value>
  static JAX_MMA_DEVICE void store_to_smem(arch::SmemAddress buffer,
                                           const Value (&values)[kChunkValues]) {
    if constexpr (kRowRun == 1 && kIsHalf<Element>) {
      // Each lane names one 16-byte line of the upper or the lower 8x8 matrix.
      const uint32_t line = arch::lane_index() % 8;
      const uint32_t first_row = subtile_row<1>(arch::lane_index() / 8 % 2) / 8 * 8;
      const auto pair = [&](uint32_t i) {
        return arch::pack<Element>(narrow<float>(values[i]), narrow<float>(values[i + 1]));
      };
#pragma unroll
      for (uint32_t i = 0; i < kChunkValues; i += 4) {
        const uint32_t at =
            kMMajor ? offset(first_row, 2 * i + line) : offset(first_row + line, 2 * i);
        arch::store_matrices<kMMajor>(buffer + at, pair(i), pair(i + 2));
      }
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kChunkValues; ++i) {
        const uint32_t at =
            offset(subtile_row<kRowRun>(accumulator_half(i)), accumulator_column(i));
        arch::store_smem(buffer + at, narrow<Element>(values[i]));
      }
    }
  }

  JAX_MMA_DEVICE void copy_by_tma(arch::SmemAddress buffer, arch::BoxOrigin box) const {
#pragma unroll
    for (uint32_t column = 0; column < kColumns; column += Panels::kPanelColumns) {
      arch::tma_store(map_, {box.column + column, box.line, box.matrix},
                      buffer + Panels::unswizzled(0, column));
    }
    arch::tma_store_commit();
  }

  // Each thread moves a Unit at a time.
  template <class Unit>
  JAX_MMA_DEVICE void copy_by_threads(arch::SmemAddress buffer, arch::BoxOrigin box,
                                      uint32_t end_n) const {
    constexpr uint32_t kUnitColumns = sizeof(Unit) / kElementBytes;
    constexpr uint32_t kLineUnits = ceil_div(kColumns, kUnitColumns);
    const uint32_t lines = kMMajor ? schedule_.n : schedule_.m;
    const uint32_t columns = kMMajor ? schedule_.m : schedule_.n;
    const uint32_t end_line = kMMajor ? end_n : lines;
    const uint32_t column = thread() % kLineUnits * kUnitColumns;
    if (box.column + column >= columns) return;
    Element* destination = static_cast<Element*>(array_.data) +
                           (uint64_t{box.matrix} * lines + box.line) * columns + box.column +
                           column;
    // This loop is not unrolled, because every chunk already has its own copy of it.
#pragma unroll 1
    for (uint32_t line = thread() / kLineUnits; line < kLines && box.line + line < end_line;
         line += arch::kWarpgroupThreads / kLineUnits) {
      arch::store_global(reinterpret_cast<Unit*>(destination + uint64_t{line} * columns),
                         arch::load_smem<Unit>(buffer + Panels::swizzled(line, column)));
    }
  }

  const arch::TensorMap& map_;
  const OutputArray& array_;
  const Schedule& schedule_;
  arch::SmemAddress buffers_;
  uint32_t barrier_id_, next_buffer_ = 0;
};

// Split-K inside a cluster: CTAs add up each other's accumulators straight from smem. That needs no
// scratch buffer and no atomics, and the order of the additions is fixed.
//
// Each of the kThreads consumer threads has its own instance, and reads only what the thread with
// its number in each other CTA has published.
template <uint32_t kThreads>
class SplitKReduction {
 public:
  JAX_MMA_DEVICE SplitKReduction(arch::SmemAddress smem, uint32_t thread)
      : smem_(smem + thread * uint32_t{sizeof(arch::Words4)}) {}

  // Stores `values` as this thread's accumulators from number `first` on.
  template <class Accumulator, uint32_t kCount>
  JAX_MMA_DEVICE void publish(const Accumulator (&values)[kCount], uint32_t first) const {
#pragma unroll
    for (uint32_t i = 0; i < kCount; i += 4) {
      arch::Words4 words;
#pragma unroll
      for (uint32_t j = 0; j < 4; ++j) words.word[j] = arch::bit_cast<uint32_t>(values[i + j]);
      arch::store_smem(smem_ + offset(first + i), words);
    }
  }

  // Sets `totals` to the sum, over all splits, of this thread's accumulators from number `first`
  // on.
  template <class Accumulator, uint32_t kCount>
  JAX_MMA_DEVICE void gather(Accumulator (&totals)[kCount], uint32_t first,
                             const Schedule& schedule, CtaCoord cta) const {
    // A remote load takes hundreds of cycles, so at least four are in flight together. A batch that
    // runs past the last split loads that one again, so that no branch comes between its loads.
    constexpr uint32_t kSplitsAtOnce = kCount < 16 ? 4 : 1;
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) totals[i] = 0;
#pragma unroll 1
    for (uint32_t first_split = 0; first_split < schedule.split_k; first_split += kSplitsAtOnce) {
      arch::Words4 loaded[kSplitsAtOnce][kCount / 4];
#pragma unroll
      for (uint32_t split = 0; split < kSplitsAtOnce; ++split) {
        cta.split = min(first_split + split, schedule.split_k - 1);
        const arch::SmemAddress remote = arch::map_to_cta(smem_, schedule.rank(cta));
#pragma unroll
        for (uint32_t i = 0; i < kCount; i += 4) {
          loaded[split][i / 4] = arch::load_from_cluster(remote + offset(first + i));
        }
      }
#pragma unroll
      for (uint32_t split = 0; split < kSplitsAtOnce; ++split) {
        const bool counts = split == 0 || first_split + split < schedule.split_k;
#pragma unroll
        for (uint32_t i = 0; i < kCount; ++i) {
          totals[i] += arch::bit_cast<Accumulator>(counts ? loaded[split][i / 4].word[i % 4] : 0);
        }
      }
    }
  }

 private:
  // Threads are interleaved in runs of four values, so that a warp's access has no bank conflict.
  static JAX_MMA_DEVICE uint32_t offset(uint32_t value) { return value * kThreads * 4; }

  arch::SmemAddress smem_;
};

}  // namespace jax_mma
