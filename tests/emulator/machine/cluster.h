// The state of one running cluster: its blocks, warpgroups, warps and threads.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <optional>
#include <span>

#include "accumulator.h"
#include "global_memory.h"
#include "instructions.h"
#include "lane_maps.h"
#include "mbarrier.h"
#include "ordering.h"
#include "scheduler.h"
#include "shared_memory.h"

namespace jax_mma::emulator {

struct Launch {
  const Kernel& kernel;
  std::span<const std::byte> parameter;
  uint32_t blocks, threads, cluster_blocks, shared_bytes;
  GlobalMemory global_memory;

  uint32_t warp_threads() const { return kernel.processor.warp_threads; }
  uint32_t warps() const { return (threads + warp_threads() - 1) / warp_threads(); }
};

// Runs the clusters one after another. Throws at the first fault.
void run(Launch& launch);

struct Block;
struct Cluster;
struct Thread;

// The thread on whose fiber the caller runs.
Thread& this_thread();

struct Warpgroup {
  Warpgroup(uint32_t registers, Agent products) : registers(registers), products(products) {}

  uint32_t registers;  // of each thread
  const Agent products;
  Meeting meeting{"threads of the warpgroup"};
  std::deque<Accumulator> accumulators;
  std::map<uint32_t, Clock> before_products;  // by group: what any of the warps did before it
};

// Lanes share one clock, so races between the lanes of a warp show only through their effects.
struct Warp {
  Warp(uint32_t index, uint32_t width, uint32_t lanes, Warpgroup& warpgroup, Agent agent);

  Event now() const { return {agent, past.time(agent)}; }
  void tick() { past.add({agent, now().time + 1}); }

  // Adds to `clock` all that the warp has done or seen, and nothing that it does later.
  void publish(Clock& clock) {
    clock.add(past);
    tick();
  }

  // For an instruction that all lanes must execute. One of them runs `action`.
  template <class Action>
  void execute(Meeting::Instruction instruction, Action action) {
    meeting.attend(instruction, lanes, [&] {
      require(lanes - meeting.left() == width, instruction.name, " needs a whole warp");
      action();
    });
  }

  const uint32_t index;
  const uint32_t width, lanes;  // that a whole warp has, and that this one was launched with
  Warpgroup& warpgroup;
  const Agent agent;
  Clock past;
  Clock settled;  // the past up to its last bar.sync or mbarrier fence, for a relaxed arrival
  Meeting meeting{"lanes"};
  CommitGroups products;
  std::vector<uint32_t> offered, exchanged;  // by lane, for the next shuffle and from the last
  bool has_fenced_products = false;
};

struct Thread {
  // The thread's own block, to which a `shared::cta` address must belong.
  Block& own_block(uint32_t address) const;

  // A synchronous access to the shared memory of `owner`.
  uint8_t* access(Block& owner, uint32_t address, uint32_t bytes, const Operation& operation) const;

  const Processor& processor() const;
  void require_sm(uint32_t first, const char* instruction) const;

  uint32_t lane() const { return index - warp.index * warp.width; }

  template <class Operands>
  const Operands& operands_as() const {
    return *static_cast<const Operands*>(operands);
  }

  const uint32_t index;
  Block& block;
  Warp& warp;
  ProxyFences proxy_fences = {};
  std::optional<CommitGroups> tma_stores = {}, async_copies = {};
  const void* operands = nullptr;  // of the collective instruction at which it waits
};

// A meeting that orders what its members did before it ahead of what they do after.
class Barrier {
 public:
  explicit Barrier(const char* members) : meeting_(members) {}

  void pass(Warp& warp, Meeting::Instruction instruction, uint32_t expected, bool relaxed = false);
  void leave() { meeting_.leave(); }

 private:
  Meeting meeting_;
  Clock before_arrivals_, before_completion_;
};

struct Block {
  Block(Cluster& cluster, uint32_t index);

  Mbarrier& mbarrier(uint32_t offset);

  Cluster& cluster;
  const uint32_t index, rank;
  SharedMemory shared_memory;
  std::deque<Warpgroup> warpgroups;
  std::deque<Warp> warps;
  std::vector<Thread> threads;
  uint32_t running_threads;
  Barrier barrier{"warps"};                // of all that have not exited
  std::map<uint32_t, Barrier> barriers;    // by id
  std::map<uint32_t, Mbarrier> mbarriers;  // by offset
  uint32_t spare_registers = 0;            // for each thread of one warpgroup
  WaitQueue register_waiters;
};

struct Cluster {
  Cluster(Launch& launch, uint32_t first_block);

  Block& block(uint32_t rank);

  Launch& launch;
  Agents agents;
  std::deque<Block> blocks;
  std::vector<Thread*> threads;  // by task
  Barrier barrier{"threads of the cluster"};
};

}  // namespace jax_mma::emulator
