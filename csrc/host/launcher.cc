#include "launcher.h"

#include <algorithm>
#include <cstring>
#include <mutex>

namespace jax_mma {
namespace {

const Buffer& buffer_at(std::span<const Buffer> buffers, uint32_t index) {
  if (index >= buffers.size()) throw MalformedRecord("it names a buffer that the call lacks");
  return buffers[index];
}

bool fits(const Record::TensorMap& tensor, const Buffer& buffer) {
  size_t bytes = tensor.element_bytes;
  for (const uint32_t extent : tensor.extents) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) return false;
  }
  return bytes <= buffer.bytes;
}

}  // namespace

Driver::Kernel Launcher::load(const Record& record, std::string_view binary) {
  const std::pair key{driver_->current_device(), record.header.binary_digest};
  {
    const std::shared_lock lock(mutex_);
    if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
  }
  // Loading can wait for the device, so it must not hold up launches on other devices. Two threads
  // may then load the same binary, which only wastes one copy.
  const Driver::Kernel kernel = driver_->load(binary, record.header);
  const std::unique_lock lock(mutex_);
  return kernels_.try_emplace(key, kernel).first->second;
}

uint32_t Launcher::resident_clusters(Driver::Kernel kernel, const Record::Header& launch) {
  const std::pair key{kernel, launch.cluster_ctas};
  {
    const std::shared_lock lock(mutex_);
    const auto found = resident_clusters_.find(key);
    if (found != resident_clusters_.end()) return found->second;
  }
  const uint32_t clusters = driver_->resident_clusters(kernel, launch);
  const std::unique_lock lock(mutex_);
  return resident_clusters_[key] = clusters;
}

void Launcher::launch(const Record& record, std::string_view binary,
                      std::span<const Buffer> buffers, Driver::Stream stream) {
  // A device needs a tensor map on 64 bytes, but CUDA 13 declares the driver's type on 128.
  alignas(kTensorMapBytes) std::byte parameter[kMaxParameterBytes];
  std::memcpy(parameter, record.parameter.data(), record.parameter.size());
  for (const Record::Pointer& pointer : record.pointers) {
    std::memcpy(parameter + pointer.parameter_offset, &buffer_at(buffers, pointer.buffer).data,
                sizeof(void*));
  }
  for (const Record::TensorMap& tensor : record.tensor_maps) {
    const Buffer& buffer = buffer_at(buffers, tensor.buffer);
    if (!fits(tensor, buffer)) throw MalformedRecord("a tensor is larger than its buffer");
    driver_->encode(tensor, buffer.data, parameter + tensor.parameter_offset);
  }
  const Driver::Kernel kernel = load(record, binary);
  Record::Header header = record.header;
  // A persistent cluster that had to wait for another to end would double the kernel's time.
  if (header.version == kPersistentRecordVersion) {
    if (const uint32_t clusters = resident_clusters(kernel, header)) {
      header.ctas = std::min(header.ctas, clusters * header.cluster_ctas);
    }
  }
  driver_->launch(kernel, header, parameter, stream);
}

}  // namespace jax_mma
