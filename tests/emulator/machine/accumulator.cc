#include "accumulator.h"

#include <algorithm>

#include "error.h"

namespace jax_mma::emulator {
namespace {

// A signalling NaN: reading it spoils the result, and any arithmetic on it changes its bits.
constexpr uint32_t kInFlight = 0x7FA5'5A5A;

}  // namespace

// Calls `visit(register, element)` with each register of a warp and its place in the matrix.
template <class Visit>
void Accumulator::for_each_register(uint32_t warp, Visit visit) {
  const uint32_t n = n_;
  for (uint32_t thread = warp * kWarpThreads; thread < (warp + 1) * kWarpThreads; ++thread) {
    uint32_t* registers = registers_[thread];
    for (uint32_t value = 0; value < n / 2; ++value) {
      const auto [row, column] = accumulator_position(thread, value);
      visit(registers[value], matrix_[row * n + column]);
    }
  }
}

Accumulator::Accumulator(const Registers& registers, uint32_t n)
    : registers_(registers), n_(n), matrix_(kWarpgroupThreads * n / 2) {
  for (uint32_t warp = 0; warp < kWarpgroupWarps; ++warp) fence(warp);
}

bool Accumulator::is(const Registers& registers, uint32_t n) const {
  return n == n_ && registers == registers_;
}

bool Accumulator::overlaps_in_flight(const Registers& registers, uint32_t n) const {
  return in_flight_[0] && registers[0] < registers_[0] + n_ / 2 &&
         registers_[0] < registers[0] + n / 2;
}

uint32_t* Accumulator::issue(uint32_t group, bool keep_values) {
  for (uint32_t warp = 0; warp < kWarpgroupWarps; ++warp) {
    if (in_flight_[warp]) continue;
    in_flight_[warp] = true;
    for_each_register(warp, [&](uint32_t& held, uint32_t element) {
      require(held == element || !keep_values,
              "wgmma_fence is missing between a write to an accumulator and wgmma");
      held = kInFlight;
    });
  }
  last_group_ = group;
  if (!keep_values) std::ranges::fill(matrix_, 0);
  return matrix_.data();
}

void Accumulator::retire(uint32_t warp, uint32_t completed_group) {
  if (!in_flight_[warp] || last_group_ > completed_group) return;
  in_flight_[warp] = false;
  for_each_register(warp, [](uint32_t& held, uint32_t element) {
    require(held == kInFlight, "an accumulator was written while its wgmma was in flight");
    held = element;
  });
}

void Accumulator::fence(uint32_t warp) {
  if (in_flight_[warp]) return;
  for_each_register(warp, [](uint32_t held, uint32_t& element) { element = held; });
}

}  // namespace jax_mma::emulator
