// One block's shared memory, which remembers its accesses in order to find races.
#pragma once

#include <cstdint>
#include <vector>

#include "ordering.h"

namespace jax_mma::emulator {

// A shared address is a block's rank in its cluster, above an offset into that block's window.
constexpr uint32_t kRankShift = 24;
constexpr uint32_t rank_of(uint32_t address) { return address >> kRankShift; }
constexpr uint32_t offset_of(uint32_t address) { return address % (1u << kRankShift); }

// What TMA and wgmma move at a time, and what a swizzle permutes.
constexpr uint32_t kChunkBytes = 16;

// Where the chunk at `offset` lies under a swizzle of `width` bytes: 32, 64, 128, or 0 for none.
constexpr uint32_t swizzled(uint32_t offset, uint32_t width) {
  return width ? offset ^ (offset / 128 % (width / kChunkBytes) * kChunkBytes) : offset;
}

struct Operation {
  const char* name;
  bool writes = false;
  bool async_proxy = false;
};

inline constexpr Operation kLoad{.name = "load"};
inline constexpr Operation kStore{.name = "store", .writes = true};
inline constexpr Operation kAsyncCopy{.name = "cp.async", .writes = true};
inline constexpr Operation kAsyncStore{.name = "st.async", .writes = true};
inline constexpr Operation kMbarrierInit{.name = "mbarrier_init", .writes = true};
inline constexpr Operation kMbarrierUse{.name = "mbarrier operation"};
inline constexpr Operation kTmaLoad{.name = "TMA load", .writes = true, .async_proxy = true};
inline constexpr Operation kTmaSignal{.name = "TMA load's signal", .async_proxy = true};
inline constexpr Operation kTmaStore{.name = "TMA store", .async_proxy = true};
inline constexpr Operation kWgmmaRead{.name = "wgmma", .async_proxy = true};

// The times of its warp at which a thread executed fence.proxy.async, in ascending order.
using ProxyFences = std::vector<uint32_t>;

struct Access {
  const Operation* operation;
  Event event;
  const ProxyFences* writer_fences = nullptr;  // only in a thread's own writes

  bool operator==(const Access&) const = default;
};

class SharedMemory {
 public:
  SharedMemory(uint32_t block, uint32_t start, uint32_t bytes, Agents& agents);

  // Checks an access that follows the events in `past`, and returns the memory. `bytes` is a power
  // of two, and at most a chunk.
  uint8_t* access(uint32_t offset, uint32_t bytes, const Access& access, const Clock& past);

  // The memory exists from this event, which precedes all that the block's threads do...
  Event allocation() const { return allocation_; }
  // ...until the block exits, having seen the events in `past`.
  void free(const Clock& past);

 private:
  struct Record {
    Access access;
    uint32_t byte_mask;
  };

  void check_order(const Access& earlier, const Access& later, const Clock& past,
                   uint32_t offset) const;
  std::string describe(const Access& access, uint32_t offset) const;

  uint32_t block_, start_;
  const Agents& agents_;
  Event allocation_;
  bool freed_ = false;
  std::vector<uint8_t> bytes_;
  std::vector<std::vector<Record>> history_;  // by chunk: each byte's last write, and reads since
  Clock accesses_;
};

}  // namespace jax_mma::emulator
