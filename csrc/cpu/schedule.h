// Runs a call: it packs the tokens, and then gives each task its problem.
#pragma once

#include <cstring>
#include <vector>

#include "call.h"
#include "parallel.h"

namespace jax_mma::cpu {

// So many tokens are worth a task that packs them.
inline constexpr int64_t kPackedTokens = 32;

inline void run_batch(const Call& call, Kernel kernel, ffi::ThreadPool& pool, int64_t threads) {
  const Range all{0, call.token_count()};
  const int64_t parts = ceil_div(all.size(), kPackedTokens);
  parallel_for(pool, threads, call.token_matrices() * parts, [&](int64_t part) {
    const int64_t token = part % parts * kPackedTokens;
    kernel.pack(call.tokens_of(part / parts, all),
                {token, std::min(token + kPackedTokens, all.end)});
  });
  const TaskGrid grid(all.size(), call.rows(), call.weights.size(),
                      ceil_div(threads, call.batch_size()));
  parallel_for(pool, threads, call.batch_size() * grid.size(), [&](int64_t task) {
    kernel.multiply(call.problem(task / grid.size(), all), grid[task % grid.size()]);
  });
}

// A run of the tokens of a ragged product, and the position in the batch of its expert.
struct Group {
  int64_t position;
  Range tokens;
};

// Those at hand that have tokens, as jax_mma/ops/groups.py defines them. The sizes and the first
// number may have any value.
inline std::vector<Group> busy_groups(const Call& call) {
  const ffi::AnyBuffer &sizes = call.ragged[0], &numbers = call.ragged[1];
  std::vector<Group> groups;
  int64_t position = -int64_t{numbers.typed_data<int32_t>()[0]}, end = 0;
  for (size_t i = 0; i < sizes.element_count() && position < call.batch_size(); ++i, ++position) {
    const int64_t begin = end;
    end = std::clamp(begin + sizes.typed_data<int32_t>()[i], begin, call.token_count());
    if (position >= 0 && end > begin) groups.push_back({position, {begin, end}});
  }
  return groups;
}

// Each group is a problem of its own, so its tiles suit its size.
inline void run_groups(const Call& call, Kernel kernel, ffi::ThreadPool& pool, int64_t threads) {
  const std::vector<Group> groups = busy_groups(call);
  Range busy{0, 0};
  if (!groups.empty()) busy = {groups.front().tokens.begin, groups.back().tokens.end};
  for (const Range idle : {Range{0, busy.begin}, Range{busy.end, call.token_count()}}) {
    std::fill(call.output_at(0, idle.begin), call.output_at(0, idle.end), std::byte{0});
  }

  // Groups differ in size, so each thread gets several tasks, and they finish nearly together.
  constexpr int64_t kTasksPerThread = 4;
  std::vector<std::pair<Group, Range>> packings;
  std::vector<std::pair<Group, Task>> tasks;
  for (const Group& group : groups) {
    const int64_t tokens = group.tokens.size();
    for (const Range part : Pieces{{0, tokens}, kPackedTokens}) packings.emplace_back(group, part);
    const int64_t share = ceil_div(kTasksPerThread * threads * tokens, busy.size());
    const TaskGrid grid(tokens, call.rows(), call.weights.size(), std::min(share, threads));
    for (int64_t i = 0; i < grid.size(); ++i) tasks.emplace_back(group, grid[i]);
  }
  const int64_t packers = std::clamp<int64_t>(busy.size() / kPackedTokens, 1, threads);
  parallel_for(pool, packers, packings.size(), [&](int64_t i) {
    const auto& [group, part] = packings[i];
    kernel.pack(call.tokens_of(0, group.tokens), part);
  });
  parallel_for(pool, threads, tasks.size(), [&](int64_t i) {
    const auto& [group, task] = tasks[i];
    kernel.multiply(call.problem(group.position, group.tokens), task);
  });
}

}  // namespace jax_mma::cpu
