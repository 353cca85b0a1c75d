// How the machine reports what hardware would reject, or would get wrong in silence.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace jax_mma::emulator {

struct Hex {
  uint64_t value;

  friend std::ostream& operator<<(std::ostream& out, Hex hex) {
    return out << "0x" << std::hex << hex.value << std::dec;
  }
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  throw std::runtime_error(text(parts...));
}

// The parts are evaluated even when the condition holds, so hot paths pass only cheap ones.
template <class... Parts>
void require(bool condition, Parts... parts) {
  if (!condition) fail(parts...);
}

}  // namespace jax_mma::emulator
