// What cuTensorMapEncodeTiled keeps in the 128 bytes that are opaque to its caller.
#pragma once

#include <cstdint>

namespace jax_mma::emulator {

constexpr uint32_t kTensorMapBytes = 128;
constexpr uint32_t kTensorMapAlignment = 64;

struct TensorMap {
  static constexpr uint32_t kMaxRank = 5;
  static constexpr uint64_t kSignature = 0x70614d726f736e54;

  uint64_t signature = kSignature;
  char* address;
  uint64_t extents[kMaxRank] = {};
  uint64_t strides[kMaxRank] = {};  // in bytes, so the first is the size of an element
  uint16_t box[kMaxRank] = {};
  uint16_t rank, swizzle_bytes;
};

static_assert(sizeof(TensorMap) <= kTensorMapBytes);

}  // namespace jax_mma::emulator
