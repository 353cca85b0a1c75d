#include <cstdint>

#include "driver.h"
#include "hip_api.h"
#include "library.h"

namespace jax_mma {
namespace {

class HipDriver final : public Driver {
 public:
  explicit HipDriver(const std::string& library) : library_(library) {}

  // XLA sets the thread's device around a call.
  Device current_device() const override {
    int ordinal = 0;
    get_device_(&ordinal);
    return reinterpret_cast<Device>(static_cast<intptr_t>(ordinal));
  }

  Kernel load(std::string_view binary, const Record::Header&) const override {
    // HIP keeps the image's address and makes no copy, so it must live as long as the module.
    const std::string& image = *new std::string(binary);
    hip::Module module = nullptr;
    hip::Function function = nullptr;
    load_module_(&module, image.c_str());
    get_function_(&function, module, kKernelName);
    return function;
  }

  void encode(const Record::TensorMap&, void*, void*) const override {
    throw MalformedRecord("AMD GPUs have no tensor maps");
  }

  void launch(Kernel kernel, const Record::Header& launch, void* parameter,
              Stream stream) const override {
    if (launch.cluster_ctas != 1) throw MalformedRecord("AMD GPUs have no clusters");
    launch_kernel_(kernel, launch.ctas, 1u, 1u, launch.threads, 1u, 1u, launch.smem_bytes, stream,
                   &parameter, nullptr);
  }

 private:
  Library library_;
  DescribeStatus describe_ = library_.find<hip::hipGetErrorString>("hipGetErrorString");
  CheckedFunction<hip::hipGetDevice> get_device_{library_, "hipGetDevice", describe_};
  CheckedFunction<hip::hipModuleLoadData> load_module_{library_, "hipModuleLoadData", describe_};
  CheckedFunction<hip::hipModuleGetFunction> get_function_{library_, "hipModuleGetFunction",
                                                           describe_};
  CheckedFunction<hip::hipModuleLaunchKernel> launch_kernel_{library_, "hipModuleLaunchKernel",
                                                             describe_};
};

}  // namespace

std::unique_ptr<Driver> open_hip_driver(const std::string& library) {
  return std::make_unique<HipDriver>(library);
}

}  // namespace jax_mma
