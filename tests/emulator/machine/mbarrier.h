// A barrier in shared memory whose phases wait for arrivals and for the bytes of TMA loads.
#pragma once

#include <cstdint>
#include <string>

#include "ordering.h"
#include "scheduler.h"

namespace jax_mma::emulator {

constexpr uint32_t kMbarrierBytes = 8;

struct Warp;

class Mbarrier {
 public:
  Mbarrier(std::string name, uint32_t arrivals, Agents& agents);

  void arrive(Warp& warp, uint32_t expected_bytes);
  void wait(Warp& warp, uint32_t parity);

  // The event of every load that counts towards the current phase.
  Event current_loads() const { return {loads_, completed_phases_ + 1}; }
  void count_load(uint32_t bytes);

 private:
  bool can_complete() const { return missing_arrivals_ == 0 && loaded_bytes_ == expected_bytes_; }
  void advance();
  void complete();
  std::string describe() const;

  std::string name_;
  Agent loads_;
  uint32_t arrivals_, missing_arrivals_;
  uint64_t expected_bytes_ = 0, loaded_bytes_ = 0;
  uint32_t completed_phases_ = 0;
  bool completion_seen_ = true;
  Clock before_arrivals_, before_completion_;
  WaitQueue waiters_{[this] { return "on " + describe(); }};
};

}  // namespace jax_mma::emulator
