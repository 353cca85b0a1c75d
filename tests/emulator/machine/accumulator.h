// The accumulator registers of a warpgroup, which belong to the tensor cores while in flight.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "lane_maps.h"

namespace jax_mma::emulator {

// Warps are numbered within the warpgroup here.
class Accumulator {
 public:
  using Registers = std::array<uint32_t*, kWarpgroupThreads>;

  Accumulator(const Registers& registers, uint32_t n);

  bool is(const Registers& registers, uint32_t n) const;
  bool overlaps_in_flight(const Registers& registers, uint32_t n) const;

  // Takes the registers for a product in commit group `group`, and returns their values as a
  // matrix: zeros unless `keep_values`. The registers themselves are poisoned until `retire`.
  uint32_t* issue(uint32_t group, bool keep_values);

  // Hands a warp's registers back, unless a group after `completed_group` still needs them.
  void retire(uint32_t warp, uint32_t completed_group);

  // Accepts what ordinary code has written to a warp's registers.
  void fence(uint32_t warp);

 private:
  template <class Visit>
  void for_each_register(uint32_t warp, Visit visit);

  Registers registers_;
  uint32_t n_;
  std::vector<uint32_t> matrix_;
  uint32_t last_group_ = 0;
  std::array<bool, kWarpgroupWarps> in_flight_ = {};
};

}  // namespace jax_mma::emulator
