#include "mbarrier.h"

#include "cluster.h"

namespace jax_mma::emulator {
namespace {

constexpr uint32_t kMaxMbarrierCount = (1 << 20) - 1;  // of arrivals, and of bytes

Mbarrier& use_mbarrier(Thread& thread, Block& block, uint32_t address) {
  Mbarrier& barrier = block.mbarrier(offset_of(address));
  thread.access(block, address, kMbarrierBytes, kMbarrierUse);
  return barrier;
}

}  // namespace

Mbarrier::Mbarrier(std::string name, uint32_t arrivals, Agents& agents)
    : name_(std::move(name)),
      loads_(agents.add("the TMA loads on " + name_)),
      arrivals_(arrivals),
      missing_arrivals_(arrivals) {}

void Mbarrier::arrive(Warp& warp, uint32_t expected_bytes) {
  // PTX demands that a wait sees each phase complete before anything arrives in the next.
  if (missing_arrivals_ == 0 || !completion_seen_) {
    fail("too many arrivals on ", name_, ": a phase has had its ", arrivals_,
         ", and no thread has yet waited for it");
  }
  --missing_arrivals_;
  expected_bytes_ += expected_bytes;
  if (expected_bytes_ > kMaxMbarrierCount) fail("more than 2^20 - 1 bytes pend on ", describe());
  warp.publish(before_arrivals_);
  advance();
}

void Mbarrier::count_load(uint32_t bytes) {
  loaded_bytes_ += bytes;
  advance();
}

void Mbarrier::wait(Warp& warp, uint32_t parity) {
  require(parity < 2, "waits for parity ", parity, ", which is neither 0 nor 1");
  while (completed_phases_ % 2 == parity) {
    if (can_complete()) {
      complete();
    } else {
      waiters_.wait();
    }
  }
  completion_seen_ = true;
  warp.past.add(before_completion_);
}

void Mbarrier::advance() {
  if (missing_arrivals_ == 0 && loaded_bytes_ > expected_bytes_) {
    fail("more bytes are loaded than expected on ", describe());
  }
  if (!can_complete()) return;
  // Loads land only when a thread waits for them, so that a surplus one still meets this phase.
  if (loaded_bytes_ == 0) {
    complete();
  } else {
    waiters_.wake_all();
  }
}

void Mbarrier::complete() {
  before_completion_ = before_arrivals_;
  before_completion_.add(current_loads());
  ++completed_phases_;
  completion_seen_ = false;
  missing_arrivals_ = arrivals_;
  expected_bytes_ = loaded_bytes_ = 0;
  waiters_.wake_all();
}

std::string Mbarrier::describe() const {
  return text(name_, ", whose phase ", completed_phases_, " has ", arrivals_ - missing_arrivals_,
              " of ", arrivals_, " arrivals and ", loaded_bytes_, " of ", expected_bytes_,
              " bytes");
}

void mbarrier_init(unsigned barrier, unsigned arrivals) {
  require(arrivals >= 1 && arrivals <= kMaxMbarrierCount, "an mbarrier cannot count ", arrivals,
          " arrivals");
  Thread& thread = this_thread();
  Block& block = thread.own_block(barrier);
  thread.access(block, barrier, kMbarrierBytes, kMbarrierInit);
  const uint32_t offset = offset_of(barrier);
  block.mbarriers.try_emplace(offset, text("mbarrier ", Hex{offset}, " of block ", block.index),
                              arrivals, block.cluster.agents);
}

void mbarrier_arrive_expecting(unsigned barrier, unsigned bytes) {
  Thread& thread = this_thread();
  use_mbarrier(thread, thread.own_block(barrier), barrier).arrive(thread.warp, bytes);
}

void mbarrier_arrive(unsigned barrier) {
  Thread& thread = this_thread();
  Block& block = thread.block.cluster.block(rank_of(barrier));
  use_mbarrier(thread, block, barrier).arrive(thread.warp, 0);
}

void mbarrier_wait(unsigned barrier, unsigned parity) {
  Thread& thread = this_thread();
  use_mbarrier(thread, thread.own_block(barrier), barrier).wait(thread.warp, parity);
}

}  // namespace jax_mma::emulator
