// Where wgmma finds a matrix in shared memory (PTX ISA, "Matrix Descriptor Format").
#pragma once

#include <cstdint>

#include "error.h"
#include "shared_memory.h"

namespace jax_mma::emulator {

// The matrix consists of lines that are contiguous before swizzling. They run along k if it is
// K-major, and along m or n if it is MN-major.
class Descriptor {
 public:
  Descriptor(uint64_t bits, bool k_major, uint32_t line_bytes)
      : start_(field(bits, 0)), swizzle_(kSwizzleBytes[bits >> 62]) {
    constexpr uint64_t kDefinedBits = 0xC00E'3FFF'3FFF'3FFF;
    const auto check = [&](bool condition, const char* problem) {
      require(condition, "descriptor ", Hex{bits}, problem);
    };
    check((bits & ~kDefinedBits) == 0, " has reserved bits set");
    check((bits >> 49 & 7) == 0, " has a base offset, which is not emulated");
    if (swizzle_) {
      check(start_ % (8 * swizzle_) < swizzle_, " is not aligned to eight lines of its swizzle");
      check(!k_major || start_ % swizzle_ + line_bytes <= swizzle_,
            " reaches along k past the width of its swizzle");
    }
    const uint32_t leading = field(bits, 16), stride = field(bits, 32);
    const bool swapped = !k_major && !swizzle_;
    next_eight_lines_ = swapped ? leading : stride;
    next_span_ = swapped ? stride : leading;
  }

  // The shared offset of a line's byte.
  uint32_t offset(uint32_t line, uint32_t byte) const {
    const uint32_t span = swizzle_ ? swizzle_ : kChunkBytes;
    return swizzled(start_ + line / 8 * next_eight_lines_ + line % 8 * span +
                        byte / span * next_span_ + byte % span,
                    swizzle_);
  }

 private:
  static constexpr uint32_t kSwizzleBytes[] = {0, 128, 64, 32};

  static uint32_t field(uint64_t bits, int shift) { return (bits >> shift & 0x3FFF) * kChunkBytes; }

  uint32_t start_, swizzle_, next_eight_lines_, next_span_;
};

}  // namespace jax_mma::emulator
