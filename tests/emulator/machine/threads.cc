// Thread indices, barriers among threads, and register budgets.
#include <algorithm>

#include "cluster.h"

namespace jax_mma::emulator {
namespace {

// PTX promises only that it is always the same lane. One in the middle exposes code that assumes
// lane 0, or that the other lanes have already run, or have not.
constexpr uint32_t kElectedLane = 13;

constexpr uint32_t kBarriersPerBlock = 16;

template <class Action>
void set_registers(Meeting::Instruction instruction, Action action) {
  const uint32_t registers = instruction.operand;
  require(registers >= 24 && registers <= 256 && registers % 8 == 0, instruction.name,
          " takes a multiple of 8 from 24 to 256, not ", registers);
  Thread& thread = this_thread();
  Warpgroup& warpgroup = thread.warp.warpgroup;
  warpgroup.meeting.attend(instruction, kWarpgroupThreads, [&] {
    action(thread.block, warpgroup.registers);
    warpgroup.registers = registers;
  });
}

// Every lane of the warp gives a value, and gets them all.
std::vector<uint32_t> values_of_lanes(std::string_view instruction, uint32_t value) {
  Thread& thread = this_thread();
  Warp& warp = thread.warp;
  warp.offered.resize(warp.width);
  warp.offered[thread.lane()] = value;
  warp.execute({instruction}, [&] { warp.exchanged = warp.offered; });
  return warp.exchanged;
}

}  // namespace

unsigned thread_index() { return this_thread().index; }
unsigned cta_index() { return this_thread().block.index; }
unsigned cta_count() { return this_thread().block.cluster.launch.blocks; }
unsigned cluster_rank() { return this_thread().block.rank; }

unsigned warp_index() {
  Warp& warp = this_thread().warp;
  warp.execute({"shfl.sync"}, [] {});
  return warp.index;
}

unsigned shuffle(unsigned value, unsigned from_lane) {
  require(from_lane < this_thread().warp.width, "a shuffle names lane ", from_lane);
  return values_of_lanes("shfl.sync.idx", value)[from_lane];
}

unsigned first_lane_where(bool condition) {
  const auto votes = values_of_lanes("vote.sync.ballot", condition);
  return (std::ranges::find(votes, 1) - votes.begin()) % votes.size();
}

bool elect_one() {
  Thread& thread = this_thread();
  thread.warp.execute({"elect.sync"}, [] {});
  return thread.lane() == kElectedLane;
}

void sync_warp() {
  Warp& warp = this_thread().warp;
  warp.meeting.attend({"bar.warp.sync"}, warp.lanes, [] {});
}

void sync_threads(unsigned id, unsigned threads) {
  require(id < kBarriersPerBlock, "there is no barrier ", id);
  require(threads > 0 && threads % kWarpThreads == 0, "bar.sync counts whole warps, not ", threads,
          " threads");
  Thread& thread = this_thread();
  Warp& warp = thread.warp;
  warp.meeting.attend({"bar.sync", id}, warp.lanes, [&] {
    Barrier& barrier = thread.block.barriers.try_emplace(id, "warps").first->second;
    barrier.pass(warp, {"bar.sync", threads}, threads / kWarpThreads);
    warp.publish(warp.settled);
  });
}

void sync_cta() {
  Thread& thread = this_thread();
  Warp& warp = thread.warp;
  warp.meeting.attend({"the block's barrier"}, warp.lanes, [&] {
    thread.block.barrier.pass(warp, {"the block's barrier"}, thread.block.warps.size());
  });
}

void sync_cluster() {
  Thread& thread = this_thread();
  Cluster& cluster = thread.block.cluster;
  cluster.barrier.pass(thread.warp, {"barrier.cluster"}, cluster.threads.size());
}

void sync_cluster_relaxed() {
  Thread& thread = this_thread();
  Cluster& cluster = thread.block.cluster;
  cluster.barrier.pass(thread.warp, {"barrier.cluster"}, cluster.threads.size(), /*relaxed=*/true);
}

void fence_mbarrier_init() {
  Warp& warp = this_thread().warp;
  warp.publish(warp.settled);
}

void dealloc_registers(unsigned registers) {
  set_registers({"setmaxnreg.dec", registers}, [&](Block& block, uint32_t held) {
    require(registers <= held, "cannot shrink from ", held, " registers to ", registers);
    block.spare_registers += held - registers;
    block.register_waiters.wake_all();
  });
}

void alloc_registers(unsigned registers) {
  set_registers({"setmaxnreg.inc", registers}, [&](Block& block, uint32_t held) {
    require(registers >= held, "cannot grow from ", held, " registers to ", registers);
    while (block.spare_registers < registers - held) block.register_waiters.wait();
    block.spare_registers -= registers - held;
  });
}

}  // namespace jax_mma::emulator
