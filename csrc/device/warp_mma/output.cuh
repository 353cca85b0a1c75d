// Carries a warp's accumulators through the epilogue to global memory, a strip at a time.
//
// A strip passes through smem into the result's own order. Whatever the instruction's layout, each
// lane then has a run of neighbours, so that it reads c and writes results with wide accesses.
#pragma once

#include "common/epilogue.cuh"
#include "warp_mma/words.cuh"

namespace jax_mma {

// The matrix that a tile is part of. The tile stores nothing from `end_line` on.
template <class Result>
struct OutputMatrix {
  Result* data;
  uint32_t end_line;
};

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
  // A gate's strip has the gate weight's accumulators, and then the up weight's.
  static constexpr uint32_t kWeightBytes = kLines * kLineBytes;
  static constexpr uint32_t kBytes = Config::A::kMatrices * kWeightBytes;

  static JAX_MMA_DEVICE uint32_t offset(uint32_t m, uint32_t n) {
    return (kMMajor ? n : m) * kLineBytes + (kMMajor ? m : n) * uint32_t{sizeof(Accumulator)};
  }

  // The warp calls this once it has stored the strip at `smem`.
  static JAX_MMA_DEVICE void write(arch::SmemAddress smem, OutputCoord origin,
                                   OutputMatrix<Result> output,
                                   const typename Epilogue<Config>::Arrays& terms,
                                   const Schedule& schedule) {
    arch::sync_warp();
    write_runs(origin, output, schedule, [&](uint32_t offset, uint32_t line, uint32_t column) {
      const Accumulators sums = load(smem + offset);
      const Accumulators up_sums = Config::kGated ? load(smem + kWeightBytes + offset) : sums;
      Results values;
#pragma unroll
      for (uint32_t j = 0; j < kRun; ++j) {
        const OutputCoord element = kMMajor ? OutputCoord{origin.batch, column + j, line}
                                            : OutputCoord{origin.batch, line, column + j};
        Epilogue<Config> epilogue;
        epilogue.start_row(terms, schedule, element.batch, element.m);
        values[j] = narrow<Result>(epilogue(sums[j], up_sums[j], terms, schedule, element));
      }
      return values;
    });
    arch::sync_warp();
  }

  static JAX_MMA_DEVICE void write_zeros(OutputCoord origin, OutputMatrix<Result> output,
                                         const Schedule& schedule) {
    write_runs(origin, output, schedule, [](uint32_t, uint32_t, uint32_t) { return Results{}; });
  }

 private:
  using Accumulators = Array<Accumulator, kRun>;
  using Results = Array<Result, kRun>;

  // `results_at` takes a run's offset in the strip, and its line and column in the output.
  template <class ResultsAt>
  static JAX_MMA_DEVICE void write_runs(OutputCoord origin, OutputMatrix<Result> output,
                                        const Schedule& schedule, ResultsAt results_at) {
    const uint32_t columns = kMMajor ? schedule.m : schedule.n;
#pragma unroll 1
    for (uint32_t i = arch::lane_index(); i < kLines * kRunsPerLine; i += arch::kWarpThreads) {
      const uint32_t line = i / kRunsPerLine + (kMMajor ? origin.n : origin.m);
      const uint32_t column = i % kRunsPerLine * kRun + (kMMajor ? origin.m : origin.n);
      if (line >= output.end_line || column >= columns) continue;
      const uint32_t offset =
          i / kRunsPerLine * kLineBytes + i % kRunsPerLine * kRun * sizeof(Accumulator);
      store(output.data + uint64_t{line} * columns + column, results_at(offset, line, column),
            columns - column, columns % kRun == 0);
    }
  }

  static JAX_MMA_DEVICE Accumulators load(arch::SmemAddress run) {
    return arch::bit_cast<Accumulators>(
        gather_words<sizeof(Accumulators) / 4>([&](uint32_t offset, auto access) {
          return arch::load_smem<decltype(access)>(run + offset);
        }));
  }

  static JAX_MMA_DEVICE void store(Result* destination, Results values, uint32_t room,
                                   bool aligned) {
    if (aligned) {
      arch::store_global(reinterpret_cast<Results*>(destination), values);
      return;
    }
#pragma unroll
    for (uint32_t j = 0; j < kRun; ++j) {
      if (j < room) arch::store_global(destination + j, values[j]);
    }
  }
};

}  // namespace jax_mma
