#include "shared_memory.h"

#include <utility>

#include "error.h"

namespace jax_mma::emulator {
namespace {

constexpr uint8_t kFreshByte = 0xFF;  // NaN in every floating type

}  // namespace

SharedMemory::SharedMemory(uint32_t block, uint32_t start, uint32_t bytes, Agents& agents)
    : block_(block),
      start_(start),
      agents_(agents),
      allocation_{agents.add(text("the start of block ", block)), 1},
      bytes_(bytes, kFreshByte),
      history_((bytes + kChunkBytes - 1) / kChunkBytes) {}

uint8_t* SharedMemory::access(uint32_t offset, uint32_t bytes, const Access& access,
                              const Clock& past) {
  if (offset < start_ || offset - start_ + bytes > bytes_.size()) {
    fail(describe(access, offset), " is out of range: shared memory spans ", Hex{start_}, " to ",
         Hex{start_ + bytes_.size()});
  }
  if (offset & (bytes - 1)) fail(describe(access, offset), " is not aligned to ", bytes, " bytes");
  if (freed_) fail(describe(access, offset), " comes after that block has exited");
  if (!past.contains(allocation_)) {
    fail(describe(access, offset), " may come before that block has started; sync_cluster first");
  }

  const uint32_t index = offset - start_;
  const uint32_t byte_mask = ((1u << bytes) - 1) << (index % kChunkBytes);
  std::vector<Record>& records = history_[index / kChunkBytes];
  Record added{access, byte_mask};
  for (Record& record : records) {
    const Access& earlier = record.access;
    const bool conflicts = access.operation->writes || earlier.operation->writes;
    if (conflicts && (record.byte_mask & byte_mask)) check_order(earlier, access, past, offset);

    // Whatever follows the new access also follows those that it supersedes.
    const bool supersedes =
        access.operation->writes || (!conflicts && earlier.event.agent == access.event.agent);
    if (earlier == access) added.byte_mask |= std::exchange(record.byte_mask, 0);
    if (supersedes) record.byte_mask &= ~byte_mask;
  }
  std::erase_if(records, [](const Record& record) { return record.byte_mask == 0; });
  records.push_back(added);
  accesses_.add(access.event);
  return &bytes_[index];
}

void SharedMemory::check_order(const Access& earlier, const Access& later, const Clock& past,
                               uint32_t offset) const {
  const auto report = [&](const char* problem, const char* remedy) {
    fail(describe(later, offset), problem, earlier.operation->name, " (",
         agents_.name(earlier.event.agent), ")", remedy);
  };
  if (earlier.operation == &kMbarrierInit && later.operation->writes) {
    report(" overwrites the barrier made by an ", "");
  }
  if (!past.contains(earlier.event)) {
    report(" races with an earlier ", ": no wait or barrier orders them");
  }
  if (earlier.writer_fences && later.operation->async_proxy && !later.operation->writes) {
    const auto fence = std::ranges::lower_bound(*earlier.writer_fences, earlier.event.time);
    if (fence == earlier.writer_fences->end() || !past.contains({earlier.event.agent, *fence})) {
      report(" may miss an earlier ", ": the writer needs a proxy fence, and then a barrier");
    }
  }
}

void SharedMemory::free(const Clock& past) {
  if (const std::optional<Agent> agent = accesses_.ahead_of(past)) {
    fail("block ", block_, " exits while its shared memory may still be in use by ",
         agents_.name(*agent));
  }
  freed_ = true;
}

std::string SharedMemory::describe(const Access& access, uint32_t offset) const {
  return text("the ", access.operation->name, " at shared offset ", Hex{offset}, " of block ",
              block_);
}

}  // namespace jax_mma::emulator
