#include "cluster.h"

#include <utility>

namespace jax_mma::emulator {
namespace {

thread_local Cluster* current_cluster;

// The most that the launch bounds allow, which is what the assembler gives a kernel that uses
// setmaxnreg.
uint32_t entry_registers(const Kernel& kernel) {
  constexpr uint32_t kRegistersPerSm = 65536;
  return std::min(kRegistersPerSm / (kernel.max_threads * kernel.ctas_per_sm) / 8 * 8, 255u);
}

void exit_thread(Thread& thread) {
  Block& block = thread.block;
  thread.warp.meeting.leave();
  if (thread.warp.meeting.left() == thread.warp.lanes) block.barrier.leave();
  block.cluster.barrier.leave();
  if (--block.running_threads > 0) return;
  Clock past;
  for (const Warp& warp : block.warps) past.add(warp.past);
  block.shared_memory.free(past);
}

void run_thread() {
  Thread& thread = this_thread();
  const Launch& launch = thread.block.cluster.launch;
  try {
    launch.kernel.run(launch.parameter.data());
  } catch (const std::runtime_error& error) {
    fail("block ", thread.block.index, ", thread ", thread.index, ": ", error.what());
  }
  exit_thread(thread);
}

// One line for each run of threads that wait for the same thing; empty if none waits.
std::string describe_waits(const Cluster& cluster, const Scheduler& scheduler) {
  std::string report;
  for (uint32_t first = 0, end; first < cluster.threads.size(); first = end) {
    const Thread& thread = *cluster.threads[first];
    const WaitQueue* blocker = scheduler.blocker(first);
    const uint32_t block_end = first - thread.index + cluster.launch.threads;
    for (end = first + 1; end < block_end && scheduler.blocker(end) == blocker;) ++end;
    const std::string wait = blocker ? blocker->describe() : "";
    if (wait.empty()) continue;
    const uint32_t last = cluster.threads[end - 1]->index;
    report += text("\n  block ", thread.block.index, ", ",
                   last == thread.index ? text("thread ", last, " waits ")
                                        : text("threads ", thread.index, " to ", last, " wait "),
                   wait);
  }
  return report;
}

}  // namespace

void run(Launch& launch) {
  Scheduler scheduler;
  for (uint32_t rank = 0; rank < launch.cluster_blocks; ++rank) {
    for (uint32_t thread = 0; thread < launch.threads; ++thread) {
      scheduler.add_task(rank * launch.warps() + thread / launch.warp_threads());
    }
  }
  for (uint32_t first = 0; first < launch.blocks; first += launch.cluster_blocks) {
    Cluster cluster(launch, first);
    current_cluster = &cluster;
    scheduler.run(run_thread);
    const std::string waits = describe_waits(cluster, scheduler);
    require(waits.empty(), "deadlock:", waits);
  }
  launch.global_memory.require_results_written();
}

Thread& this_thread() { return *current_cluster->threads[Scheduler::current().running_task()]; }

Warp::Warp(uint32_t index, uint32_t width, uint32_t lanes, Warpgroup& warpgroup, Agent agent)
    : index(index),
      width(width),
      lanes(lanes),
      warpgroup(warpgroup),
      agent(agent),
      products{warpgroup.products} {
  tick();
}

Block& Thread::own_block(uint32_t address) const {
  require(rank_of(address) == block.rank, "shared address ", Hex{address},
          " is not in this block, whose rank is ", block.rank);
  return block;
}

uint8_t* Thread::access(Block& owner, uint32_t address, uint32_t bytes,
                        const Operation& operation) const {
  const Access access{&operation, warp.now(), operation.writes ? &proxy_fences : nullptr};
  return owner.shared_memory.access(offset_of(address), bytes, access, warp.past);
}

const Processor& Thread::processor() const { return block.cluster.launch.kernel.processor; }

void Thread::require_sm(uint32_t first, const char* instruction) const {
  require(processor().sm >= first, processor().name, " has no ", instruction);
}

void Barrier::pass(Warp& warp, Meeting::Instruction instruction, uint32_t expected, bool relaxed) {
  if (relaxed) {
    before_arrivals_.add(warp.settled);
  } else {
    warp.publish(before_arrivals_);
  }
  meeting_.attend(instruction, expected,
                  [&] { before_completion_ = std::exchange(before_arrivals_, {}); });
  warp.past.add(before_completion_);
}

Block::Block(Cluster& cluster, uint32_t index)
    : cluster(cluster),
      index(index),
      rank(index % cluster.launch.cluster_blocks),
      shared_memory(index, cluster.launch.kernel.processor.shared_start,
                    cluster.launch.shared_bytes, cluster.agents),
      running_threads(cluster.launch.threads),
      register_waiters([this] {
        return text("for registers, of which the block has ", spare_registers, " to spare");
      }) {
  const Launch& launch = cluster.launch;
  const auto add_agent = [&](const char* kind, size_t number) {
    return cluster.agents.add(text(kind, number, " of block ", index));
  };
  const uint32_t width = launch.warp_threads();
  threads.reserve(launch.threads);
  for (uint32_t thread = 0; thread < launch.threads; ++thread) {
    if (thread % kWarpgroupThreads == 0) {
      warpgroups.emplace_back(entry_registers(launch.kernel),
                              add_agent("the products of warpgroup ", warpgroups.size()));
    }
    if (thread % width == 0) {
      warps.emplace_back(warps.size(), width, std::min(width, launch.threads - thread),
                         warpgroups.back(), add_agent("warp ", warps.size()));
      warps.back().past.add(shared_memory.allocation());
    }
    threads.push_back({thread, *this, warps.back()});
  }
}

Mbarrier& Block::mbarrier(uint32_t offset) {
  const auto found = mbarriers.find(offset);
  require(found != mbarriers.end(), "mbarrier ", Hex{offset}, " of block ", index,
          " is not initialised");
  return found->second;
}

Cluster::Cluster(Launch& launch, uint32_t first_block) : launch(launch) {
  for (uint32_t rank = 0; rank < launch.cluster_blocks; ++rank) {
    for (Thread& thread : blocks.emplace_back(*this, first_block + rank).threads) {
      threads.push_back(&thread);
    }
  }
}

Block& Cluster::block(uint32_t rank) {
  require(rank < launch.cluster_blocks, "there is no block of rank ", rank, " in a cluster of ",
          launch.cluster_blocks);
  return blocks[rank];
}

}  // namespace jax_mma::emulator
