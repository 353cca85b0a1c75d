// Launches any kernel that a record describes. It knows nothing of matrix products.
#pragma once

#include <map>
#include <memory>
#include <shared_mutex>
#include <span>
#include <utility>

#include "driver.h"
#include "record.h"

namespace jax_mma {

struct Buffer {
  void* data;
  size_t bytes;
};

// A launcher may be called from several threads. It allocates no device memory, so its launches can
// be captured in a graph.
class Launcher {
 public:
  explicit Launcher(std::unique_ptr<Driver> driver) : driver_(std::move(driver)) {}

  // Loads the binary on the current device, unless it is there already.
  Driver::Kernel load(const Record& record, std::string_view binary);

  void launch(const Record& record, std::string_view binary, std::span<const Buffer> buffers,
              Driver::Stream stream);

 private:
  uint32_t resident_clusters(Driver::Kernel kernel, const Record::Header& launch);

  std::unique_ptr<Driver> driver_;
  std::shared_mutex mutex_;
  std::map<std::pair<Driver::Device, BinaryDigest>, Driver::Kernel> kernels_;
  std::map<std::pair<Driver::Kernel, uint32_t>, uint32_t> resident_clusters_;  // by cluster size
};

}  // namespace jax_mma
