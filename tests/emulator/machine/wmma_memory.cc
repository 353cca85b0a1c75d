// wmma.load and wmma.store, on shared memory.
#include <algorithm>
#include <cstring>

#include "cluster.h"
#include "fragments.h"

namespace jax_mma::emulator {
namespace {

constexpr uint32_t kMaxPieces = 64;  // a 16 by 16 accumulator, in chunks

struct WmmaOperands {
  const WmmaMatrix& matrix;
  void* fragment;
};

// A matrix in memory is a series of lines: its rows, or its columns.
struct Lines {
  explicit Lines(const WmmaMatrix& matrix)
      : count(matrix.column_major ? matrix.columns : matrix.rows),
        bytes(matrix.rows * matrix.columns / count * bytes_of(matrix.type)),
        stride(matrix.stride * bytes_of(matrix.type)),
        piece(std::min(bytes, kChunkBytes)) {}

  uint32_t count, bytes, stride;
  uint32_t piece;  // how much is accessed at a time
};

// PTX aligns every line to the size of a lane's fragment, unless the lines are packed. The CUDA
// guide adds that strides are multiples of 16 bytes.
void check_alignment(const WmmaMatrix& matrix, const Lines& lines) {
  const uint32_t alignment = wmma_elements(matrix) * bytes_of(matrix.type);
  require(matrix.address % alignment == 0, "wmma's address ", Hex{matrix.address},
          " is not aligned to its fragment of ", alignment, " bytes");
  require(lines.stride >= lines.bytes, "wmma's stride of ", lines.stride,
          " bytes is shorter than its lines of ", lines.bytes);
  const uint32_t multiple = std::max(alignment, kChunkBytes);
  require(lines.stride == lines.bytes || lines.stride % multiple == 0, "wmma's stride of ",
          lines.stride, " bytes is not a multiple of ", multiple);
}

// Calls `move(held, stored, size)` for each element of each lane, with its two places.
template <class Move>
void move_fragments(const char* instruction, const Operation& operation, WmmaOperands operands,
                    Move move) {
  Thread& thread = this_thread();
  thread.operands = &operands;
  thread.warp.execute({instruction}, [&] {
    const WmmaMatrix& matrix = operands.matrix;
    const Thread* lanes = &thread - thread.lane();
    for (uint32_t lane = 0; lane < kWarpThreads; ++lane) {
      require(lanes[lane].operands_as<WmmaOperands>().matrix == matrix, "the lanes pass ",
              instruction, " different addresses or strides");
    }
    const Lines lines(matrix);
    check_alignment(matrix, lines);
    uint8_t* pieces[kMaxPieces];
    for (uint32_t byte = 0; byte < lines.count * lines.bytes; byte += lines.piece) {
      const uint32_t address =
          matrix.address + byte / lines.bytes * lines.stride + byte % lines.bytes;
      pieces[byte / lines.piece] =
          thread.access(thread.own_block(address), address, lines.piece, operation);
    }
    const uint32_t size = bytes_of(matrix.type);
    for (uint32_t lane = 0; lane < kWarpThreads; ++lane) {
      auto* held = static_cast<uint8_t*>(lanes[lane].operands_as<WmmaOperands>().fragment);
      for (uint32_t element = 0; element < wmma_elements(matrix); ++element) {
        auto [line, place] = wmma_position(matrix, lane, element);
        if (matrix.column_major) std::swap(line, place);
        const uint32_t byte = line * lines.bytes + place * size;
        move(held + element * size, pieces[byte / lines.piece] + byte % lines.piece, size);
      }
    }
  });
}

}  // namespace

void wmma_load(const WmmaMatrix& matrix, void* fragment) {
  move_fragments(
      "wmma.load", kLoad, {matrix, fragment},
      [](void* held, const void* stored, size_t size) { std::memcpy(held, stored, size); });
}

void wmma_store(const WmmaMatrix& matrix, void* fragment) {
  move_fragments(
      "wmma.store", kStore, {matrix, fragment},
      [](const void* held, void* stored, size_t size) { std::memcpy(stored, held, size); });
}

}  // namespace jax_mma::emulator
