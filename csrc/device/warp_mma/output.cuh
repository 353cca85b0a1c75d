// Carries a warp's accumulators through the epilogue to global memory, a strip at a time.
//
// A strip passes through smem into the result's own order. Whatever the instruction's layout, each
// lane then has a run of neighbours, so that it reads c and writes results with wide accesses.
#pragma once

#include "common/epilogue.cuh"
#include "warp_mma/words.cuh"

namespace jax_mma {

template <class Config, uint32_t kM, uint32_t kN>
class OutputStrip {
  using Accumulator = typename Config::Accumulator;
  using Result = typename Config::OutputElement;
  static constexpr bool kMMajor = Config::kOutputMMajor;
  static constexpr uint32_t kLines = kMMajor ? kN : kM;
  static constexpr uint32_t kColumns = kMMajor ? kM : kN;
  static constexpr uint32_t kRun = min(8, 16 / sizeof(Result));
  static constexpr uint32_t kRunsPerLine = kColumns / kRun;

 public:
  // The padding moves each line to other banks. wmma wants a multiple of 32 bytes.
  static constexpr uint32_t kLineBytes = Config::Instruction::kOpaque
                                             ? round_up(kColumns * sizeof(Accumulator), 32) + 32
                                             : kColumns * sizeof(Accumulator) + 16;
  static constexpr uint32_t kBytes = kLines * kLineBytes;

  static JAX_MMA_DEVICE uint32_t offset(uint32_t m, uint32_t n) {
    return (kMMajor ? n : m) * kLineBytes + (kMMajor ? m : n) * uint32_t{sizeof(Accumulator)};
  }

  // The warp calls this once it has stored the strip at `smem`. `matrix` counts in `output`.
  static JAX_MMA_DEVICE void write(arch::SmemAddress smem, OutputCoord origin, Result* output,
                                   uint32_t matrix, const typename Epilogue<Config>::Arrays& terms,
                                   const Schedule& schedule) {
    const uint32_t lines = kMMajor ? schedule.n : schedule.m;
    const uint32_t columns = kMMajor ? schedule.m : schedule.n;
    arch::sync_warp();
#pragma unroll 1
    for (uint32_t i = arch::lane_index(); i < kLines * kRunsPerLine; i += arch::kWarpThreads) {
      const uint32_t line = i / kRunsPerLine + (kMMajor ? origin.n : origin.m);
      const uint32_t column = i % kRunsPerLine * kRun + (kMMajor ? origin.m : origin.n);
      if (line >= lines || column >= columns) continue;
      const arch::SmemAddress run =
          smem + i / kRunsPerLine * kLineBytes + i % kRunsPerLine * kRun * sizeof(Accumulator);
      const auto accumulators = arch::bit_cast<Array<Accumulator, kRun>>(
          gather_words<kRun * sizeof(Accumulator) / 4>([&](uint32_t offset, auto access) {
            return arch::load_smem<decltype(access)>(run + offset);
          }));

      Array<Result, kRun> values;
#pragma unroll
      for (uint32_t j = 0; j < kRun; ++j) {
        const OutputCoord element = kMMajor ? OutputCoord{origin.batch, column + j, line}
                                            : OutputCoord{origin.batch, line, column + j};
        Epilogue<Config> epilogue;
        epilogue.start_row(terms, schedule, element.batch, element.m);
        values[j] = narrow<Result>(epilogue(accumulators[j], terms, schedule, element));
      }
      store(output + (uint64_t{matrix} * lines + line) * columns + column, values, columns - column,
            columns % kRun == 0);
    }
    arch::sync_warp();
  }

 private:
  static JAX_MMA_DEVICE void store(Result* destination, Array<Result, kRun> values, uint32_t room,
                                   bool aligned) {
    if (aligned) {
      arch::store_global(reinterpret_cast<Array<Result, kRun>*>(destination), values);
      return;
    }
#pragma unroll
    for (uint32_t j = 0; j < kRun; ++j) {
      if (j < room) arch::store_global(destination + j, values[j]);
    }
  }
};

}  // namespace jax_mma
