// Copies of boxes between a three-dimensional tensor and shared memory.
#include <cstring>

#include "cluster.h"
#include "tensor_map.h"

namespace jax_mma::emulator {
namespace {

constexpr uint32_t kBoxAlignment = 128;

const TensorMap& tensor_map_at(const Thread& thread, const void* address) {
  const std::span<const std::byte> parameter = thread.block.cluster.launch.parameter;
  require(address >= parameter.data() && address < parameter.data() + parameter.size(),
          "a tensor map must be used where it lies in the kernel's parameter, and not copied");
  const auto& map = *static_cast<const TensorMap*>(address);
  require(map.signature == TensorMap::kSignature, "the tensor map was never encoded");
  return map;
}

// Calls `copy(shared_offset, global_address, bytes)` for each chunk of a box, where `bytes` counts
// the leading ones that lie inside the tensor.
template <class Copy>
void for_each_chunk(const TensorMap& map, Coordinates origin, uint32_t box_offset, Copy copy) {
  const int64_t element_bytes = map.strides[0];
  const int64_t line_bytes = map.box[0] * element_bytes;
  const int64_t first_byte = origin.column * element_bytes;
  require(map.rank == 3, "a 3d copy cannot use a tensor map of rank ", map.rank);
  require(box_offset % kBoxAlignment == 0, "the box at shared offset ", Hex{box_offset},
          " is not aligned to 128 bytes");
  require(first_byte % kChunkBytes == 0, "the box starts at column ", origin.column,
          ", which is not aligned to 16 bytes");
  require(map.swizzle_bytes == 0 || line_bytes == map.swizzle_bytes,
          "the layout of a box narrower than its swizzle is not documented, and not emulated");

  const auto inside = [&](int64_t index, int dimension) {
    return index >= 0 && index < static_cast<int64_t>(map.extents[dimension]);
  };
  const int64_t tensor_line_bytes = map.extents[0] * element_bytes;
  uint32_t offset = box_offset;
  for (int64_t matrix = origin.matrix; matrix - origin.matrix < map.box[2]; ++matrix) {
    for (int64_t line = origin.line; line - origin.line < map.box[1]; ++line) {
      for (int64_t byte = first_byte; byte - first_byte < line_bytes; byte += kChunkBytes) {
        const bool present = inside(matrix, 2) && inside(line, 1) && byte >= 0;
        const size_t bytes =
            present ? std::clamp<int64_t>(tensor_line_bytes - byte, 0, kChunkBytes) : 0;
        char* address =
            bytes ? map.address + matrix * map.strides[2] + line * map.strides[1] + byte : nullptr;
        copy(swizzled(offset, map.swizzle_bytes), address, bytes);
        offset += kChunkBytes;
      }
    }
  }
}

void load_box(Block& block, uint32_t destination, const void* map, Coordinates origin,
              uint32_t barrier_address) {
  const Thread& thread = this_thread();
  const Clock& past = thread.warp.past;
  Mbarrier& barrier = block.mbarrier(offset_of(barrier_address));
  const Event event = barrier.current_loads();
  block.shared_memory.access(offset_of(barrier_address), kMbarrierBytes, {&kTmaSignal, event},
                             past);
  uint32_t box_bytes = 0;
  for_each_chunk(tensor_map_at(thread, map), origin, offset_of(destination),
                 [&](uint32_t offset, const char* address, size_t bytes) {
                   uint8_t* chunk =
                       block.shared_memory.access(offset, kChunkBytes, {&kTmaLoad, event}, past);
                   std::memset(chunk, 0, kChunkBytes);
                   if (bytes) block.cluster.launch.global_memory.read(address, chunk, bytes);
                   box_bytes += kChunkBytes;
                 });
  barrier.count_load(box_bytes);
}

// Few threads ever store, and every agent lengthens every clock, so this one is made on first use.
CommitGroups& store_groups(Thread& thread) {
  if (!thread.tma_stores) {
    thread.tma_stores = {thread.block.cluster.agents.add(
        text("the TMA stores of thread ", thread.index, " of block ", thread.block.index))};
  }
  return *thread.tma_stores;
}

}  // namespace

void prefetch_tensor_map(const void* map) { tensor_map_at(this_thread(), map); }

void tma_load(unsigned destination, const void* map, Coordinates origin, unsigned barrier) {
  require(rank_of(destination) == rank_of(barrier), "a TMA load to ", Hex{destination},
          " cannot signal mbarrier ", Hex{barrier}, ", which is in another block");
  load_box(this_thread().block.cluster.block(rank_of(destination)), destination, map, origin,
           barrier);
}

void tma_load_multicast(unsigned destination, const void* map, Coordinates origin, unsigned barrier,
                        unsigned blocks) {
  require(blocks != 0, "a multicast names no block");
  Cluster& cluster = this_thread().block.cluster;
  for (uint32_t rank = 0; blocks >> rank; ++rank) {
    if (blocks >> rank & 1) load_box(cluster.block(rank), destination, map, origin, barrier);
  }
}

void tma_store(const void* map, Coordinates origin, unsigned source) {
  require(origin.column >= 0 && origin.line >= 0 && origin.matrix >= 0,
          "a TMA store cannot start at negative coordinates");
  Thread& thread = this_thread();
  Block& block = thread.own_block(source);
  const Access access{&kTmaStore, store_groups(thread).open_group()};
  for_each_chunk(tensor_map_at(thread, map), origin, offset_of(source),
                 [&](uint32_t offset, char* address, size_t bytes) {
                   const uint8_t* chunk =
                       block.shared_memory.access(offset, kChunkBytes, access, thread.warp.past);
                   if (bytes) block.cluster.launch.global_memory.write(address, chunk, bytes);
                 });
}

void tma_store_commit() { ++store_groups(this_thread()).committed; }

void tma_store_wait_read(unsigned pending) {
  Thread& thread = this_thread();
  if (thread.tma_stores) thread.warp.past.add(thread.tma_stores->completed(pending));
}

}  // namespace jax_mma::emulator
