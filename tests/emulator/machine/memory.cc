// Loads and stores that threads perform themselves.
#include <cstring>

#include "cluster.h"

namespace jax_mma::emulator {
namespace {

// ldmatrix and stmatrix move 8x8 matrices of 16-bit elements, whose rows are chunks.
constexpr uint32_t kMatrixRows = 8;
constexpr uint32_t kMatrixElementBytes = 2;

struct MatrixOperands {
  uint32_t row;
  uint32_t* fragments;  // one register for each matrix
};

// Calls `move(half, element)` for each element of `count` matrices: with its half of a lane's
// register, and its place in the shared row that some lane has named.
template <class Move>
void move_matrices(const char* instruction, const Operation& operation, MatrixOperands operands,
                   uint32_t count, bool transpose, Move move) {
  Thread& thread = this_thread();
  thread.operands = &operands;
  thread.warp.execute({instruction, count}, [&] {
    Thread* lanes = &thread - thread.lane();
    for (uint32_t matrix = 0; matrix < count; ++matrix) {
      uint8_t* rows[kMatrixRows];
      for (uint32_t row = 0; row < kMatrixRows; ++row) {
        const Thread& lane = lanes[matrix * kMatrixRows + row];
        const uint32_t address = lane.operands_as<MatrixOperands>().row;
        rows[row] = lane.access(lane.own_block(address), address, kChunkBytes, operation);
      }
      for (uint32_t lane = 0; lane < kWarpThreads; ++lane) {
        auto* fragment = reinterpret_cast<uint8_t*>(
            &lanes[lane].operands_as<MatrixOperands>().fragments[matrix]);
        for (uint32_t half = 0; half < 2; ++half) {
          auto [row, column] = accumulator_position(lane, half);
          if (transpose) std::swap(row, column);
          move(fragment + half * kMatrixElementBytes, rows[row] + column * kMatrixElementBytes);
        }
      }
    }
  });
}

}  // namespace

unsigned smem_start() { return map_to_cta(this_thread().processor().shared_start, cluster_rank()); }

unsigned map_to_cta(unsigned address, unsigned rank) {
  return rank << kRankShift | offset_of(address);
}

void load_smem(unsigned address, void* value, unsigned bytes) {
  const Thread& thread = this_thread();
  std::memcpy(value, thread.access(thread.own_block(address), address, bytes, kLoad), bytes);
}

void store_to_cluster(unsigned address, const void* value, unsigned bytes, unsigned barrier) {
  require(rank_of(address) == rank_of(barrier), "an st.async to ", Hex{address},
          " cannot signal mbarrier ", Hex{barrier}, ", which is in another block");
  const Thread& thread = this_thread();
  Block& owner = thread.block.cluster.block(rank_of(address));
  const Clock& past = thread.warp.past;
  // This also checks that the block has started, before its barrier is looked for.
  owner.shared_memory.access(offset_of(barrier), kMbarrierBytes,
                             {&kMbarrierUse, owner.shared_memory.allocation()}, past);
  Mbarrier& signalled = owner.mbarrier(offset_of(barrier));
  const Access access{&kAsyncStore, signalled.current_loads()};
  std::memcpy(owner.shared_memory.access(offset_of(address), bytes, access, past), value, bytes);
  signalled.count_load(bytes);
}

void store_smem(unsigned address, const void* value, unsigned bytes) {
  const Thread& thread = this_thread();
  std::memcpy(thread.access(thread.own_block(address), address, bytes, kStore), value, bytes);
}

void load_global(const void* address, void* value, unsigned bytes) {
  require_aligned(address, bytes);
  this_thread().block.cluster.launch.global_memory.read(address, value, bytes);
}

void store_global(void* address, const void* value, unsigned bytes) {
  require_aligned(address, bytes);
  this_thread().block.cluster.launch.global_memory.write(address, value, bytes);
}

void load_matrices(unsigned row, unsigned* fragments, unsigned count, bool transpose) {
  this_thread().require_sm(75, "ldmatrix");
  move_matrices("ldmatrix", kLoad, {row, fragments}, count, transpose,
                [](uint8_t* half, const uint8_t* element) {
                  std::memcpy(half, element, kMatrixElementBytes);
                });
}

void store_matrices(unsigned row, unsigned* fragments, unsigned count, bool transpose) {
  this_thread().require_sm(90, "stmatrix");
  move_matrices("stmatrix", kStore, {row, fragments}, count, transpose,
                [](const uint8_t* half, uint8_t* element) {
                  std::memcpy(element, half, kMatrixElementBytes);
                });
}

void fence_async_proxy() {
  Thread& thread = this_thread();
  thread.proxy_fences.push_back(thread.warp.now().time);
  thread.warp.tick();
}

}  // namespace jax_mma::emulator
