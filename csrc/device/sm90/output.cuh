// Carries a warpgroup's results from registers to global memory, a chunk at a time.
#pragma once

#include "arch/cluster.cuh"
#include "arch/tma.cuh"
#include "arch/warpgroup.cuh"
#include "sm90/chunk.cuh"

namespace jax_mma {

struct OutputArray {
  void* data;
  // TMA can store the result only if its lines are multiples of 16 bytes.
  uint32_t aligned;
};

// A chunk leaves from one of several buffers while the next is computed.
template <class Config>
class OutputWriter {
  using Element = typename Config::OutputElement;
  static constexpr uint32_t kElementBytes = sizeof(Element), kBuffers = Config::kOutputBuffers;
  static constexpr bool kMMajor = Config::kOutputMMajor;
  static_assert(kBuffers >= 2);

 public:
  using Chunks = Chunk<Config, Element>;
  using Panels = typename Chunks::Panels;
  static constexpr uint32_t kBytes = kBuffers * Chunks::kBytes;

  JAX_MMA_DEVICE OutputWriter(const arch::TensorMap& map, const OutputArray& array,
                              const Schedule& schedule, arch::SmemAddress buffers,
                              uint32_t barrier_id)
      : map_(map), array_(array), schedule_(schedule), buffers_(buffers), barrier_id_(barrier_id) {}

  // Where the warpgroup stores the next chunk.
  JAX_MMA_DEVICE arch::SmemAddress buffer() const {
    return buffers_ + next_buffer_ * Chunks::kBytes;
  }

  // The warpgroup then calls this. The chunk is written up to `end_n`, which in a product that is
  // ragged along N may come before the result's edge.
  JAX_MMA_DEVICE void send(OutputCoord origin, uint32_t end_n) {
    const arch::SmemAddress buffer = this->buffer();
    next_buffer_ = next_buffer_ + 1 == kBuffers ? 0 : next_buffer_ + 1;

    arch::fence_async_proxy();
    // Waiting here for the buffer of the next chunk lets one barrier serve both hand-overs.
    if (thread() == 0) arch::tma_store_wait_read<kBuffers - 2>();
    arch::sync_threads(barrier_id_, arch::kWarpgroupThreads);

    const arch::BoxOrigin box = Chunks::box(origin);
    if (!array_.aligned) {
      copy_by_threads<Element>(buffer, box, end_n);
    } else if (Config::kRagged == Ragged::kN && origin.n + Chunks::kN > end_n) {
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
  static constexpr uint32_t kLines = Chunks::kLines, kColumns = Chunks::kColumns;

  static JAX_MMA_DEVICE uint32_t thread() { return arch::thread_index() % arch::kWarpgroupThreads; }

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

}  // namespace jax_mma
