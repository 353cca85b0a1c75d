// The functions of libamdhip64 that the launcher calls, as hip_runtime_api.h documents them.
#include "driver.h"

namespace jax_mma::emulator {
namespace {

constexpr Status kHipInvalidValue{1, "hipErrorInvalidValue"};
constexpr Status kHipInvalidImage{200, "hipErrorInvalidImage"};
constexpr Status kHipNotFound{500, "hipErrorNotFound"};
constexpr Status kHipLaunchFailure{719, "hipErrorLaunchFailure"};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// The calling thread's last error is described in full.
const char* hipGetErrorString(int error) {
  const char* description = error == kSuccess ? "no error" : describe_last_error(error);
  return description ? description : "unknown error";
}

int hipGetDevice(int* device) {
  *device = 0;
  return kSuccess;
}

int hipModuleLoadData(void** module, const void* image) {
  return failing_with(kHipInvalidImage, [&] { *module = load_module(image); });
}

// A kernel may use all of the LDS without asking.
int hipModuleGetFunction(void** function, void* module, const char* name) {
  return failing_with(kHipNotFound, [&] {
    const Kernel& kernel = find_kernel(module, name);
    require(kernel.processor.sm == 0, "HIP cannot run a kernel for ", kernel.processor.name);
    *function = new Function{kernel, kernel.processor.shared_bytes};
  });
}

int hipModuleLaunchKernel(void* handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, void* stream, void** parameters, void** extra) {
  const auto& function = *static_cast<const Function*>(handle);
  return launch(function, kHipInvalidValue, kHipLaunchFailure, [&] {
    require(parameters && !extra, "only an array of parameters is emulated");
    require(uint64_t{grid_x} * block_x < uint64_t{1} << 32, "the grid has 2^32 threads or more");
    return LaunchRequest{.grid = {grid_x, grid_y, grid_z},
                         .block = {block_x, block_y, block_z},
                         .shared_bytes = shared_bytes,
                         .stream = static_cast<const LaunchBuffers*>(stream),
                         .parameter = parameters[0]};
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace jax_mma::emulator
