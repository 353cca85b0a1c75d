#include "global_memory.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

#include "error.h"

namespace jax_mma::emulator {
namespace {

std::atomic<uint64_t> bytes_read;

// Addresses below the buffer wrap around to huge offsets.
size_t offset_in(const Buffer& buffer, const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(buffer.data);
}

auto find_buffer(std::span<const Buffer> buffers, const void* address, size_t bytes) {
  return std::ranges::find_if(buffers, [&](const Buffer& buffer) {
    return bytes <= buffer.bytes && offset_in(buffer, address) <= buffer.bytes - bytes;
  });
}

}  // namespace

void require_aligned(const void* address, size_t bytes) {
  require(reinterpret_cast<uintptr_t>(address) % bytes == 0, "global address ", address,
          " is not aligned to ", bytes, " bytes");
}

GlobalMemory::GlobalMemory(const LaunchBuffers& launch)
    : operands_(launch.buffers, launch.operand_count),
      results_(launch.buffers + launch.operand_count, launch.result_count) {
  for (const Buffer& result : results_) written_.emplace_back(result.bytes);
}

void GlobalMemory::read(const void* address, void* value, size_t bytes) const {
  if (find_buffer(operands_, address, bytes) == operands_.end()) {
    fail("reads ", bytes, " bytes outside the operands, at ", locate(address));
  }
  bytes_read.fetch_add(bytes, std::memory_order_relaxed);
  std::memcpy(value, address, bytes);
}

void GlobalMemory::write(void* address, const void* value, size_t bytes) {
  const auto result = find_buffer(results_, address, bytes);
  if (result == results_.end()) {
    fail("writes ", bytes, " bytes outside the results, at ", locate(address));
  }
  std::vector<bool>& written = written_[result - results_.begin()];
  std::fill_n(written.begin() + offset_in(*result, address), bytes, true);
  std::memcpy(address, value, bytes);
}

void GlobalMemory::require_results_written() const {
  for (size_t result = 0; result < written_.size(); ++result) {
    const std::vector<bool>& written = written_[result];
    const auto gap = std::ranges::find(written, false);
    require(gap == written.end(), "the kernel never wrote byte ", gap - written.begin(),
            " of result ", result, ", which has ", written.size(), " bytes");
  }
}

// Relative to the nearest buffer below, which is most likely the one that was meant.
std::string GlobalMemory::locate(const void* address) const {
  std::string place = text(address);
  size_t nearest = PTRDIFF_MAX;
  const auto consider = [&](const char* kind, std::span<const Buffer> buffers) {
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (offset_in(buffers[i], address) >= nearest) continue;
      nearest = offset_in(buffers[i], address);
      place = text("byte ", nearest, " of ", kind, i, ", which has ", buffers[i].bytes, " bytes");
    }
  };
  consider("operand ", operands_);
  consider("result ", results_);
  return place;
}

extern "C" [[gnu::visibility("default")]] uint64_t jax_mma_emulator_bytes_read() {
  return bytes_read;
}

}  // namespace jax_mma::emulator
