#include "record.h"

#include <cstring>

namespace jax_mma {
namespace {

void require(bool condition, const char* problem) {
  if (!condition) throw MalformedRecord(problem);
}

template <class T>
T take(std::string_view& bytes) {
  require(bytes.size() >= sizeof(T), "it is cut short");
  T value;
  std::memcpy(&value, bytes.data(), sizeof(T));
  bytes.remove_prefix(sizeof(T));
  return value;
}

template <class Patch>
std::vector<Patch> take_patches(std::string_view& bytes, uint32_t count, size_t size,
                                size_t alignment, size_t parameter_bytes) {
  std::vector<Patch> patches;
  for (uint32_t i = 0; i < count; ++i) {
    const size_t offset = patches.emplace_back(take<Patch>(bytes)).parameter_offset;
    require(offset % alignment == 0 && offset + size <= parameter_bytes,
            "an argument is misaligned or outside the parameter");
  }
  return patches;
}

}  // namespace

Record Record::decode(std::string_view bytes) {
  Record record;
  const Header& header = record.header = take<Header>(bytes);
  if (header.version != kRecordVersion && header.version != kPersistentRecordVersion) {
    throw std::invalid_argument(
        "launch record version " + std::to_string(header.version) +
        " is unknown to this build; compile or export the program again with this jax_mma");
  }
  require(header.parameter_bytes <= kMaxParameterBytes, "the parameter is too large");
  record.pointers = take_patches<Pointer>(bytes, header.pointer_count, sizeof(void*),
                                          alignof(void*), header.parameter_bytes);
  record.tensor_maps = take_patches<TensorMap>(bytes, header.tensor_map_count, kTensorMapBytes,
                                               kTensorMapAlignment, header.parameter_bytes);
  require(bytes.size() == header.parameter_bytes, "the parameter has the wrong length");
  record.parameter = bytes;
  return record;
}

}  // namespace jax_mma
