#include "driver.h"

#include <dlfcn.h>

#include <cfenv>
#include <cstring>

#include "tensor_map.h"

namespace jax_mma::emulator {
namespace {

constexpr uint32_t kMaxBlocks = (1u << 31) - 1;
constexpr uint32_t kMaxThreads = 1024;
constexpr uint32_t kMaxParameterBytes = 4096;

std::atomic<uint64_t> launches, launched_blocks;
thread_local int last_error_code = kSuccess;
thread_local std::string last_error;

// XLA's threads flush subnormal numbers to zero, and a GPU does not.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

Launch checked_launch(const Function& function, const LaunchRequest& request,
                      std::span<std::byte> parameter) {
  require(request.stream, "the stream must describe the launch's buffers");
  const uint32_t blocks = length("grid", request.grid, kMaxBlocks);
  const uint32_t threads = length("block", request.block, kMaxThreads);
  require(blocks % request.cluster_blocks == 0, "a grid of ", blocks,
          " does not divide into clusters of ", request.cluster_blocks);
  require(threads <= function.kernel.max_threads, threads, " threads exceed the launch bound of ",
          function.kernel.max_threads);
  const uint32_t allowed = function.max_shared_bytes;
  require(request.shared_bytes <= allowed, request.shared_bytes,
          " bytes of shared memory exceed the function's limit of ", allowed);
  std::memcpy(parameter.data(), request.parameter, parameter.size());
  return {function.kernel,
          parameter,
          blocks,
          threads,
          request.cluster_blocks,
          request.shared_bytes,
          GlobalMemory(*request.stream)};
}

}  // namespace

int failing_with(Status status, const std::function<void()>& action) {
  try {
    action();
    return kSuccess;
  } catch (const std::exception& error) {
    last_error = text(status.name, ": ", error.what());
    return last_error_code = status.code;
  }
}

const char* describe_last_error(int code) {
  return code == last_error_code ? last_error.c_str() : nullptr;
}

void* load_module(const void* image) {
  void* module = dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL);
  if (!module) fail(dlerror());
  return module;
}

const Kernel& find_kernel(void* module, const char* name) {
  const auto* kernel = static_cast<const Kernel*>(dlsym(module, name));
  require(kernel, "the module has no kernel named ", name);
  require(kernel->parameter_bytes <= kMaxParameterBytes, "the kernel's parameter has ",
          kernel->parameter_bytes, " bytes, more than ", kMaxParameterBytes);
  return *kernel;
}

uint32_t length(const char* what, Dimensions dimensions, uint32_t limit) {
  require(dimensions.y == 1 && dimensions.z == 1, "only a one-dimensional ", what, " is emulated");
  require(dimensions.x >= 1 && dimensions.x <= limit, "the size of the ", what, " is ",
          dimensions.x, ", outside 1 to ", limit);
  return dimensions.x;
}

int launch(const Function& function, Status refused, Status failed,
           const std::function<LaunchRequest()>& read_request) {
  alignas(kTensorMapAlignment) std::byte storage[kMaxParameterBytes];
  const std::span parameter(storage, function.kernel.parameter_bytes);
  std::optional<Launch> checked;
  const int status = failing_with(
      refused, [&] { checked.emplace(checked_launch(function, read_request(), parameter)); });
  if (status != kSuccess) return status;
  ++launches;
  launched_blocks += checked->blocks;
  const DefaultFloatEnvironment environment;
  return failing_with(failed, [&] { run(*checked); });
}

// For tests; no part of either driver.
extern "C" [[gnu::visibility("default")]] uint64_t jax_mma_emulator_launch_count() {
  return launches;
}

extern "C" [[gnu::visibility("default")]] uint64_t jax_mma_emulator_cta_count() {
  return launched_blocks;
}

}  // namespace jax_mma::emulator
