// Divides a product into tasks, and runs them on XLA's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>

#include "product.h"
#include "xla/ffi/api/ffi.h"

namespace jax_mma::cpu {

// With this many tokens the arithmetic takes far longer than decoding the weight, which a task does
// once.
inline constexpr int64_t kTaskTokens = 128;

// The tasks of one matrix of the output.
class TaskGrid {
 public:
  // `wanted_tasks` affects only how the rows are cut, which does not change the order of additions.
  TaskGrid(int64_t tokens, int64_t rows, int64_t products, int64_t wanted_tasks)
      : tokens_(tokens), rows_(rows), token_tasks_(ceil_div(tokens, kTaskTokens)) {
    const int64_t sums_per_row = products * std::min(tokens, kTaskTokens);
    const int64_t max_rows = std::min(
        kMaxTaskRows, kMaxTaskOutputs / sums_per_row / kTaskRowMultiple * kTaskRowMultiple);
    // The count is a multiple of the wanted one, so that threads finish together.
    const int64_t row_tasks =
        round_up(ceil_div(rows, max_rows), ceil_div(wanted_tasks, token_tasks_));
    task_rows_ = round_up(ceil_div(rows, row_tasks), kTaskRowMultiple);
  }

  int64_t size() const { return token_tasks_ * ceil_div(rows_, task_rows_); }

  // Tokens vary fastest, so that tasks which run together share the weight in the cache.
  Task operator[](int64_t index) const {
    const int64_t token = index % token_tasks_ * kTaskTokens;
    const int64_t row = index / token_tasks_ * task_rows_;
    return {{token, std::min(token + kTaskTokens, tokens_)},
            {row, std::min(row + task_rows_, rows_)}};
  }

 private:
  // A whole iteration of a task's rows is prefetched, and has to stay in the caches.
  static constexpr int64_t kMaxTaskRows = 8192;

  int64_t tokens_, rows_, token_tasks_, task_rows_;
};

// Hands out the indices below a count, and knows when the work on all of them has ended.
class WorkQueue {
 public:
  explicit WorkQueue(int64_t count) : count_(count) {}

  template <class Body>
  void drain(const Body* body) {
    for (int64_t index; (index = claimed_++) < count_;) {
      (*body)(index);
      if (++finished_ < count_) continue;
      const std::lock_guard lock(mutex_);
      all_finished_.notify_one();
    }
  }

  void wait() {
    const auto is_finished = [this] { return finished_ == count_; };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (is_finished()) return;
    }
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, is_finished);
  }

 private:
  // The other threads lag by the time they took to wake. Sleeping would cost as much again.
  static constexpr std::chrono::microseconds kSpinTime{50};

  const int64_t count_;
  std::atomic<int64_t> claimed_ = 0, finished_ = 0;
  std::mutex mutex_;
  std::condition_variable all_finished_;
};

// Calls body(0) to body(count - 1) on up to `threads` threads, this one among them.
//
// It waits only for calls that another thread has begun. A pool that is busy, even with callers of
// this function, therefore cannot deadlock it.
template <class Body>
void parallel_for(xla::ffi::ThreadPool& pool, int64_t threads, int64_t count, const Body& body) {
  if (threads == 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) body(index);
    return;
  }
  // A thread that arrives after the return finds the queue empty, and never touches `body`.
  const auto queue = std::make_shared<WorkQueue>(count);
  try {
    for (int64_t i = 1; i < std::min(threads, count); ++i) {
      pool.Schedule([queue, body = &body] { queue->drain(body); });
    }
  } catch (const std::bad_alloc&) {
    // Threads may be at work already, so finish with those.
  }
  queue->drain(&body);
  queue->wait();
}

}  // namespace jax_mma::cpu
