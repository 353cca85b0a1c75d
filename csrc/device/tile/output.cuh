// Carries a warpgroup's results from registers to global memory, a chunk at a time.
#pragma once

#include "arch/tma.cuh"
#include "arch/warpgroup.cuh"
#include "tile/accumulator.cuh"
#include "tile/panels.cuh"
#include "tile/schedule.cuh"

namespace jax_mma {

struct OutputArray {
  void* data;
  uint32_t aligned;  // whether its lines are multiples of 16 bytes, so that TMA can store them
};

// A chunk is one slice of rows by a few tokens. It is staged in shared memory in the result's own
// order, which is where the transposition happens, and leaves from there while the next chunk is
// computed.
template <class Element, uint32_t kTileTokens, bool kRowsContiguous, uint32_t kRowRun,
          uint32_t kBuffers>
class OutputWriter {
  static constexpr uint32_t kElementBytes = sizeof(Element);

 public:
  static constexpr uint32_t kChunkTokens = smaller(kTileTokens, kElementBytes == 4 ? 16 : 32);
  static constexpr uint32_t kChunkValues = kChunkTokens / 2;  // of each thread
  static constexpr uint32_t kChunkBytes =
      round_up(kSliceRows * kChunkTokens * kElementBytes, kTileAlignment);
  static constexpr uint32_t kBytes = kBuffers * kChunkBytes;
  static_assert(kBuffers >= 2 && kTileTokens % kChunkTokens == 0);

  JAX_MMA_DEVICE OutputWriter(const arch::TensorMap& map, const OutputArray& array,
                              const Schedule& schedule, arch::SharedAddress buffers,
                              uint32_t barrier_id)
      : map_(map), array_(array), schedule_(schedule), buffers_(buffers), barrier_id_(barrier_id) {}

  // The warpgroup calls this with a chunk in the accumulator's layout.
  template <class Value>
  JAX_MMA_DEVICE void write(const Value (&values)[kChunkValues], Tile origin) {
    const arch::SharedAddress buffer = buffers_ + next_buffer_ * kChunkBytes;
    next_buffer_ = next_buffer_ + 1 == kBuffers ? 0 : next_buffer_ + 1;

    stage(buffer, values);
    arch::fence_async_proxy();
    // Waiting here for the buffer of the next chunk lets one barrier serve both hand-overs.
    if (thread() == 0) arch::tma_store_wait_read<kBuffers - 2>();
    arch::sync_threads(barrier_id_, arch::kWarpgroupThreads);

    const arch::BoxOrigin box = kRowsContiguous
                                    ? arch::BoxOrigin{origin.row, origin.token, origin.batch}
                                    : arch::BoxOrigin{origin.token, origin.row, origin.batch};
    if (!array_.aligned) {
      copy_by_element(buffer, box);
    } else if (thread() == 0) {
      copy_by_tma(buffer, box);
    }
  }

  // Shared memory must outlive the stores that read it.
  JAX_MMA_DEVICE void finish() const {
    if (thread() == 0) arch::tma_store_wait_read<0>();
  }

 private:
  static constexpr uint32_t kLines = kRowsContiguous ? kChunkTokens : kSliceRows;
  static constexpr uint32_t kColumns = kRowsContiguous ? kSliceRows : kChunkTokens;
  using Panels = SwizzledPanels<Element, kLines, kColumns>;

  static JAX_MMA_DEVICE uint32_t thread() { return arch::thread_index() % arch::kWarpgroupThreads; }

  static JAX_MMA_DEVICE uint32_t offset(uint32_t row, uint32_t token) {
    return kRowsContiguous ? Panels::swizzled(token, row) : Panels::swizzled(row, token);
  }

  template <class Value>
  static JAX_MMA_DEVICE void stage(arch::SharedAddress buffer,
                                   const Value (&values)[kChunkValues]) {
    if constexpr (kRowRun == 1 && kIsHalf<Element>) {
      // Each lane names one 16-byte line of the upper or the lower 8x8 matrix.
      const uint32_t line = arch::lane_index() % 8;
      const uint32_t first_row = slice_row<1>(arch::lane_index() / 8 % 2) / 8 * 8;
      const auto pair = [&](uint32_t i) {
        return arch::pack<Element>(narrow<float>(values[i]), narrow<float>(values[i + 1]));
      };
#pragma unroll
      for (uint32_t i = 0; i < kChunkValues; i += 4) {
        const uint32_t place =
            kRowsContiguous ? offset(first_row, 2 * i + line) : offset(first_row + line, 2 * i);
        arch::store_matrices<kRowsContiguous>(buffer + place, pair(i), pair(i + 2));
      }
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kChunkValues; ++i) {
        const uint32_t place =
            offset(slice_row<kRowRun>(accumulator_half(i)), accumulator_token(i));
        arch::store_shared(buffer + place, narrow<Element>(values[i]));
      }
    }
  }

  JAX_MMA_DEVICE void copy_by_tma(arch::SharedAddress buffer, arch::BoxOrigin box) const {
#pragma unroll
    for (uint32_t column = 0; column < kColumns; column += Panels::kPanelColumns) {
      arch::tma_store(map_, {box.column + column, box.line, box.matrix},
                      buffer + Panels::unswizzled(0, column));
    }
    arch::tma_store_commit();
  }

  JAX_MMA_DEVICE void copy_by_element(arch::SharedAddress buffer, arch::BoxOrigin box) const {
    const uint32_t lines = kRowsContiguous ? schedule_.tokens : schedule_.rows;
    const uint32_t columns = kRowsContiguous ? schedule_.rows : schedule_.tokens;
    const uint32_t column = thread() % kColumns;
    if (box.column + column >= columns) return;
    Element* destination = static_cast<Element*>(array_.data) +
                           (uint64_t{box.matrix} * lines + box.line) * columns + box.column +
                           column;
    // Not unrolled: every chunk has its own copy of this loop.
#pragma unroll 1
    for (uint32_t line = thread() / kColumns; line < kLines && box.line + line < lines;
         line += arch::kWarpgroupThreads / kColumns) {
      arch::store_global(destination + uint64_t{line} * columns,
                         arch::load_shared<Element>(buffer + Panels::swizzled(line, column)));
    }
  }

  const arch::TensorMap& map_;
  const OutputArray& array_;
  const Schedule& schedule_;
  arch::SharedAddress buffers_;
  uint32_t barrier_id_, next_buffer_ = 0;
};

}  // namespace jax_mma
