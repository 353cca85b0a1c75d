// cp.async: copies of 16 bytes to shared memory, which each thread commits and awaits for itself.
#include <cstring>

#include "cluster.h"

namespace jax_mma::emulator {
namespace {

// Made on first use, because every agent lengthens every clock.
CommitGroups& async_copies(Thread& thread) {
  if (!thread.async_copies) {
    thread.require_sm(80, "cp.async");
    thread.async_copies = {thread.block.cluster.agents.add(
        text("the copies of thread ", thread.index, " of block ", thread.block.index))};
  }
  return *thread.async_copies;
}

}  // namespace

void copy_async(unsigned destination, const void* source, bool present) {
  Thread& thread = this_thread();
  uint8_t* chunk =
      thread.own_block(destination)
          .shared_memory.access(offset_of(destination), kChunkBytes,
                                {&kAsyncCopy, async_copies(thread).open_group()}, thread.warp.past);
  std::memset(chunk, 0, kChunkBytes);
  if (!present) return;
  require_aligned(source, kChunkBytes);
  thread.block.cluster.launch.global_memory.read(source, chunk, kChunkBytes);
}

void copy_async_commit() { ++async_copies(this_thread()).committed; }

void copy_async_wait(unsigned pending) {
  Thread& thread = this_thread();
  thread.warp.past.add(async_copies(thread).completed(pending));
}

}  // namespace jax_mma::emulator
