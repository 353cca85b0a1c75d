// Which events are known to have happened before which, by vector clocks.
//
// An agent is whatever does things in order: a warp, a warpgroup's wgmma groups, a thread's TMA
// store groups, or the TMA loads of one mbarrier's phases. An asynchronous operation moves its data
// at once, but its event enters a warp's clock only through the wait that guarantees completion.
// Until then any conflicting access is an error, so it has in effect finished as late as allowed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace jax_mma::emulator {

using Agent = uint32_t;

// Times start at 1.
struct Event {
  Agent agent;
  uint32_t time;

  bool operator==(const Event&) const = default;
};

class Agents {
 public:
  Agent add(std::string name) {
    names_.push_back(std::move(name));
    return names_.size() - 1;
  }

  const std::string& name(Agent agent) const { return names_[agent]; }

 private:
  std::vector<std::string> names_;
};

// A set of events that holds, with each event, the earlier ones of its agent.
class Clock {
 public:
  uint32_t time(Agent agent) const { return agent < times_.size() ? times_[agent] : 0; }
  bool contains(Event event) const { return event.time <= time(event.agent); }

  void add(Event event) {
    if (times_.size() <= event.agent) times_.resize(event.agent + 1);
    times_[event.agent] = std::max(times_[event.agent], event.time);
  }

  void add(const Clock& other) {
    if (times_.size() < other.times_.size()) times_.resize(other.times_.size());
    std::ranges::transform(other.times_, times_, times_.begin(), std::ranges::max);
  }

  void intersect(const Clock& other) {
    for (Agent agent = 0; agent < times_.size(); ++agent) {
      times_[agent] = std::min(times_[agent], other.time(agent));
    }
  }

  // An agent with an event that `other` lacks.
  std::optional<Agent> ahead_of(const Clock& other) const {
    for (Agent agent = 0; agent < times_.size(); ++agent) {
      if (times_[agent] > other.time(agent)) return agent;
    }
    return std::nullopt;
  }

 private:
  std::vector<uint32_t> times_;
};

// Asynchronous operations that are committed in groups, which complete in order.
struct CommitGroups {
  Agent agent;
  uint32_t committed = 0;

  Event open_group() const { return {agent, committed + 1}; }

  // The last group that is complete when at most `pending` are in flight.
  Event completed(uint32_t pending) const {
    return {agent, committed - std::min(committed, pending)};
  }
};

}  // namespace jax_mma::emulator
