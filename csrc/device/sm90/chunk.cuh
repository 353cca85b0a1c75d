// A few columns of one subtile, as they lie in smem on their way to or from global memory.
#pragma once

#include "common/schedule.cuh"
#include "sm90/layouts.cuh"

namespace jax_mma {

// A chunk is in the result's own order, so any transposition happens on the way to the registers. A
// warpgroup moves it in pieces, so that few registers are needed.
template <class Config, class Element>
class Chunk {
  static constexpr bool kMMajor = Config::kOutputMMajor;
  static constexpr uint32_t kRowRun = Config::ATile::kRowRun;

 public:
  static constexpr uint32_t kN = Config::kChunkN;
  static constexpr uint32_t kPieceN = min(kN, sizeof(Element) == 4 ? 16 : 32);
  // Each thread holds this many values of a piece, in the accumulator's layout.
  static constexpr uint32_t kPieceValues = kPieceN / 2;

  static constexpr uint32_t kLines = kMMajor ? kN : kSubtileM;
  static constexpr uint32_t kColumns = kMMajor ? kSubtileM : kN;
  using Panels = SwizzledPanels<Element, kLines, kColumns>;
  static constexpr uint32_t kBytes = round_up(Panels::kBytes, kTileAlignment);
  static_assert(Config::kTileN % kN == 0);

  static JAX_MMA_DEVICE arch::BoxOrigin box(OutputCoord origin) {
    return kMMajor ? arch::BoxOrigin{origin.m, origin.n, origin.batch}
                   : arch::BoxOrigin{origin.n, origin.m, origin.batch};
  }

  // Rounds and stores the piece that starts at column `n`.
  template <class Value>
  static JAX_MMA_DEVICE void store(arch::SmemAddress chunk, uint32_t n,
                                   const Value (&values)[kPieceValues]) {
    if constexpr (kByMatrices) {
#pragma unroll
      for (uint32_t first = 0; first < kPieceValues; first += 2 * kMatrices) {
        uint32_t pairs[kMatrices];
#pragma unroll
        for (uint32_t i = 0; i < kMatrices; ++i) {
          pairs[i] = arch::pack<Element>(narrow<float>(values[first + 2 * i]),
                                         narrow<float>(values[first + 2 * i + 1]));
        }
        arch::store_matrices<kMatrices, kMMajor>(pairs, chunk + matrix_line(n + 2 * first));
      }
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kPieceValues; ++i) {
        arch::store_smem(chunk + element(n, i), narrow<Element>(values[i]));
      }
    }
  }

  static JAX_MMA_DEVICE Array<Element, kPieceValues> load(arch::SmemAddress chunk, uint32_t n) {
    Array<Element, kPieceValues> values;
    if constexpr (kByMatrices) {
      Words<kPieceValues / 2> pairs;
#pragma unroll
      for (uint32_t first = 0; first < kPieceValues; first += 2 * kMatrices) {
        arch::load_matrices<kMatrices, kMMajor>(&pairs[first / 2],
                                                chunk + matrix_line(n + 2 * first));
      }
#pragma unroll
      for (uint32_t i = 0; i < kPieceValues; ++i) {
        values[i] = Element{static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16)};
      }
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kPieceValues; ++i) {
        values[i] = arch::load_smem<Element>(chunk + element(n, i));
      }
    }
    return values;
  }

 private:
  static constexpr bool kByMatrices = kRowRun == 1 && kIsHalf<Element>;
  static constexpr uint32_t kMatrices = min(kPieceValues / 2, 4);

  static JAX_MMA_DEVICE uint32_t offset(uint32_t m, uint32_t n) {
    return kMMajor ? Panels::swizzled(n, m) : Panels::swizzled(m, n);
  }

  static JAX_MMA_DEVICE uint32_t element(uint32_t n, uint32_t value) {
    return offset(subtile_row<kRowRun>(accumulator_half(value)), n + accumulator_column(value));
  }

  // Each lane names one 16-byte line of an 8x8 matrix. The upper one at column `n` comes first,
  // then the lower one, and then those of the next eight columns.
  static JAX_MMA_DEVICE uint32_t matrix_line(uint32_t n) {
    const uint32_t line = arch::lane_index() % 8, matrix = arch::lane_index() / 8 % kMatrices;
    const uint32_t row = subtile_row<1>(matrix % 2) / 8 * 8, column = n + matrix / 2 * 8;
    return kMMajor ? offset(row, column + line) : offset(row + line, column);
  }
};

}  // namespace jax_mma
