#include "scheduler.h"

#include <algorithm>

namespace jax_mma::emulator {
namespace {

thread_local Scheduler* current_scheduler;

}  // namespace

Scheduler& Scheduler::current() { return *current_scheduler; }

void Scheduler::add_task(unsigned warp) {
  ready_.resize(std::max<size_t>(ready_.size(), warp + 1));
  tasks_.emplace_back(warp, [this] {
    try {
      body_();
    } catch (...) {
      error_ = std::current_exception();
    }
  });
}

void Scheduler::run(std::function<void()> body) {
  current_scheduler = this;
  body_ = std::move(body);
  for (unsigned task = 0; task < tasks_.size(); ++task) wake(task);
  for (bool progress = true; progress;) {
    progress = false;
    for (std::deque<unsigned>& warp : ready_) {
      while (!warp.empty()) {
        progress = true;
        running_ = warp.front();
        warp.pop_front();
        tasks_[running_].fiber.resume();
        if (error_) std::rethrow_exception(error_);
      }
    }
  }
}

void Scheduler::block(const WaitQueue& blocker) {
  Task& task = tasks_[running_];
  task.blocker = &blocker;
  task.fiber.pause();
}

void Scheduler::wake(unsigned task) {
  tasks_[task].blocker = nullptr;
  ready_[tasks_[task].warp].push_back(task);
}

void WaitQueue::wait() {
  Scheduler& scheduler = Scheduler::current();
  tasks_.push_back(scheduler.running_task());
  scheduler.block(*this);
}

void WaitQueue::wake_all() {
  Scheduler& scheduler = Scheduler::current();
  for (const unsigned task : tasks_) scheduler.wake(task);
  tasks_.clear();
}

Meeting::Meeting(const char* members) : members_(members) {}

void Meeting::arrive(Instruction instruction, unsigned expected) {
  if (arrived_ > 0) {
    require(instruction.name == instruction_.name, "executes ", instruction.name, " while other ",
            members_, " are at ", instruction_.name);
    require(instruction.operand == instruction_.operand, "passes ", instruction.operand, " to ",
            instruction.name, " where other ", members_, " passed ", instruction_.operand);
  }
  instruction_ = instruction;
  expected_ = expected;
  ++arrived_;
}

void Meeting::leave() {
  ++left_;
  if (arrived_ + left_ == expected_) waiters_.wake_all();
}

std::string Meeting::describe() const {
  // All have come, so the action itself is what waits.
  if (arrived_ == 0) return "";
  return text("at ", instruction_.name, ", which ", arrived_, " of ", expected_ - left_, " ",
              members_, " have reached");
}

}  // namespace jax_mma::emulator
