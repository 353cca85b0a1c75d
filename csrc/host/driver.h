// What the launcher needs from a GPU's driver. Every method throws std::exception on failure.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "record.h"

namespace jax_mma {

// The one entry point of every binary.
inline constexpr char kKernelName[] = "jax_mma_kernel";

class Driver {
 public:
  using Device = void*;
  using Kernel = void*;
  using Stream = void*;

  virtual ~Driver() = default;

  // Identifies the calling thread's device, on which `load` and `launch` act.
  virtual Device current_device() const = 0;
  virtual Kernel load(std::string_view binary, const Record::Header& launch) const = 0;
  virtual void encode(const Record::TensorMap& tensor, void* address, void* map) const = 0;
  // How many of the launch's clusters fit the device at once, or 0 if that is not known.
  virtual uint32_t resident_clusters(Kernel, const Record::Header&) const { return 0; }
  virtual void launch(Kernel kernel, const Record::Header& launch, void* parameter,
                      Stream stream) const = 0;
};

// Each opens the vendor's library, or any other with its interface.
std::unique_ptr<Driver> open_cuda_driver(const std::string& library);
std::unique_ptr<Driver> open_hip_driver(const std::string& library);

}  // namespace jax_mma
