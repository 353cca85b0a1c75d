// The launch record: everything about one kernel launch that is known when the program is compiled.
// jax_mma/runtime/record.py writes it.
//
// It is a Header, then its pointers, its tensor maps, and the bytes of the kernel's one parameter.
// Pointers and tensor maps depend on buffer addresses, so each launch writes them into those bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace jax_mma {

// Both versions have the same layout. The second says that the kernel's clusters take the tiles in
// turn, so that any number of them gives the same result.
inline constexpr uint32_t kRecordVersion = 1, kPersistentRecordVersion = 2;
inline constexpr size_t kMaxParameterBytes = 4096;
inline constexpr size_t kTensorMapBytes = 128;
inline constexpr size_t kTensorMapAlignment = 64;

using BinaryDigest = std::array<uint8_t, 32>;

struct MalformedRecord : std::invalid_argument {
  explicit MalformedRecord(const std::string& problem)
      : invalid_argument("malformed launch record: " + problem) {}
};

struct Record {
  struct Header {
    uint32_t version;
    uint32_t ctas, threads, cluster_ctas, smem_bytes;
    uint32_t pointer_count, tensor_map_count, parameter_bytes;
    BinaryDigest binary_digest;
  };

  // Buffers are numbered through the call's operands and then its results.
  struct Pointer {
    uint32_t parameter_offset, buffer;
  };

  // A contiguous three-dimensional tensor, innermost dimension first. Boxes are one matrix thick.
  struct TensorMap {
    uint32_t parameter_offset, buffer;
    uint32_t element_bytes, swizzle_bytes;
    uint32_t extents[3];
    uint32_t box[2];
  };

  // Throws std::invalid_argument unless every field stays inside the record and the parameter.
  static Record decode(std::string_view bytes);

  Header header;
  std::vector<Pointer> pointers;
  std::vector<TensorMap> tensor_maps;
  std::string_view parameter;
};

}  // namespace jax_mma
