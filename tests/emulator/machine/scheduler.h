// Runs GPU threads as fibers on one host thread, and lets them wait for each other.
#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "error.h"
#include "fiber.h"

namespace jax_mma::emulator {

class WaitQueue;

// One warp runs until none of its threads can, so that it gets as far ahead as hardware allows.
class Scheduler {
 public:
  // The scheduler that runs the calling fiber.
  static Scheduler& current();

  // Tasks are numbered in the order of these calls.
  void add_task(unsigned warp);

  // Calls `body` in every task, and returns when no task can go on. The first exception ends the
  // run, and is thrown from here.
  void run(std::function<void()> body);

  unsigned running_task() const { return running_; }

  // Null unless the task is blocked.
  const WaitQueue* blocker(unsigned task) const { return tasks_[task].blocker; }

 private:
  friend class WaitQueue;

  struct Task {
    Task(unsigned warp, std::function<void()> body) : warp(warp), fiber(std::move(body)) {}

    unsigned warp;
    Fiber fiber;
    const WaitQueue* blocker = nullptr;
  };

  void block(const WaitQueue& blocker);
  void wake(unsigned task);

  std::deque<Task> tasks_;
  std::vector<std::deque<unsigned>> ready_;  // by warp
  unsigned running_ = 0;
  std::function<void()> body_;
  std::exception_ptr error_;
};

class WaitQueue {
 public:
  // `describe` completes "thread 0 waits ..." in the report of a deadlock.
  explicit WaitQueue(std::function<std::string()> describe) : describe_(std::move(describe)) {}
  WaitQueue(const WaitQueue&) = delete;

  void wait();
  void wake_all();
  std::string describe() const { return describe_(); }

 private:
  std::function<std::string()> describe_;
  std::vector<unsigned> tasks_;
};

// Where threads gather to execute one instruction together.
class Meeting {
 public:
  struct Instruction {
    std::string_view name;
    unsigned operand = 0;  // on which all must agree
  };

  // `members` is a plural, such as "lanes".
  explicit Meeting(const char* members);

  // Returns once `expected` members have come or left, and the last of them has run `action`.
  template <class Action>
  void attend(Instruction instruction, unsigned expected, Action action) {
    arrive(instruction, expected);
    for (const unsigned round = round_; round == round_;) {
      if (arrived_ + left_ < expected_) {
        waiters_.wait();
        continue;
      }
      arrived_ = 0;
      action();
      ++round_;
      waiters_.wake_all();
    }
  }

  // For a member that has exited, and so is no longer waited for.
  void leave();
  unsigned left() const { return left_; }

 private:
  void arrive(Instruction instruction, unsigned expected);
  std::string describe() const;

  const char* members_;
  Instruction instruction_;
  unsigned expected_ = 0, arrived_ = 0, left_ = 0, round_ = 0;
  WaitQueue waiters_{[this] { return describe(); }};
};

}  // namespace jax_mma::emulator
