// The functions of libcuda that the launcher calls, as cuda.h documents them, for an H100.
#include <dlfcn.h>

#include <atomic>
#include <cfenv>
#include <cstring>
#include <iterator>

#include "cluster.h"
#include "tensor_map.h"

namespace jax_mma::emulator {
namespace {

struct Status {
  int code;
  const char* name;
};

constexpr int kSuccess = 0;
constexpr Status kInvalidValue{1, "CUDA_ERROR_INVALID_VALUE"};
constexpr Status kInvalidImage{200, "CUDA_ERROR_INVALID_IMAGE"};
constexpr Status kNotFound{500, "CUDA_ERROR_NOT_FOUND"};
constexpr Status kLaunchFailed{719, "CUDA_ERROR_LAUNCH_FAILED"};

constexpr int kAttributeMaxDynamicSharedBytes = 8;
constexpr int kAttributeClusterDimension = 4;

constexpr uint32_t kDefaultSharedBytes = 48 << 10;
constexpr uint32_t kMaxSharedBytes = 227 << 10;
constexpr uint32_t kMaxBlocks = (1u << 31) - 1;
constexpr uint32_t kMaxThreads = 1024;
constexpr uint32_t kMaxClusterBlocks = 8;
constexpr uint32_t kMaxParameterBytes = 4096;

// By CUtensorMapDataType and CUtensorMapSwizzle. Later enumerators are for later GPUs.
constexpr uint32_t kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
constexpr uint16_t kSwizzleBytes[] = {0, 32, 64, 128};

struct Dimensions {
  unsigned x, y, z;
};

struct LaunchAttribute {
  int id;
  union alignas(8) {
    char pad[64];
    Dimensions cluster;
  } value;
};

struct LaunchConfig {
  Dimensions grid, block;
  unsigned shared_bytes;
  const LaunchBuffers* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Function {
  const Kernel& kernel;
  std::atomic<uint32_t> max_shared_bytes = kDefaultSharedBytes;
};

std::atomic<uint64_t> launches;
thread_local int last_error_code = kSuccess;
thread_local std::string last_error;

template <class Action>
int failing_with(Status status, Action action) {
  try {
    action();
    return kSuccess;
  } catch (const std::exception& error) {
    last_error = text(status.name, ": ", error.what());
    return last_error_code = status.code;
  }
}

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

uint32_t length(const char* what, Dimensions dimensions, uint32_t limit) {
  require(dimensions.y == 1 && dimensions.z == 1, "only a one-dimensional ", what, " is emulated");
  require(dimensions.x >= 1 && dimensions.x <= limit, "the size of the ", what, " is ",
          dimensions.x, ", outside 1 to ", limit);
  return dimensions.x;
}

Launch checked_launch(const LaunchConfig& config, const Function& function,
                      std::span<const std::byte> parameter) {
  require(config.stream, "the stream must describe the launch's buffers");
  const uint32_t blocks = length("grid", config.grid, kMaxBlocks);
  const uint32_t threads = length("block", config.block, kMaxThreads);
  uint32_t cluster_blocks = 1;
  for (const LaunchAttribute& attribute : std::span(config.attributes, config.attribute_count)) {
    require(attribute.id == kAttributeClusterDimension, "launch attribute ", attribute.id,
            " is not emulated");
    cluster_blocks = length("cluster", attribute.value.cluster, kMaxClusterBlocks);
  }
  require(blocks % cluster_blocks == 0, "a grid of ", blocks, " does not divide into clusters of ",
          cluster_blocks);
  require(threads <= function.kernel.max_threads, threads, " threads exceed the launch bound of ",
          function.kernel.max_threads);
  const uint32_t allowed = function.max_shared_bytes;
  require(config.shared_bytes <= allowed, config.shared_bytes,
          " bytes of shared memory exceed the function's limit of ", allowed);
  return {function.kernel,
          parameter,
          blocks,
          threads,
          cluster_blocks,
          config.shared_bytes,
          GlobalMemory(*config.stream)};
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// The name of the calling thread's last error goes on to describe it.
int cuGetErrorName(int error, const char** name) {
  *name = error == kSuccess          ? "CUDA_SUCCESS"
          : error == last_error_code ? last_error.c_str()
                                     : nullptr;
  return *name ? kSuccess : kInvalidValue.code;
}

int cuCtxGetCurrent(void** context) {
  static char only_context;
  *context = &only_context;
  return kSuccess;
}

// An image is the path of a shared object.
int cuModuleLoadData(void** module, const void* image) {
  return failing_with(kInvalidImage, [&] {
    *module = dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL);
    if (!*module) fail(dlerror());
  });
}

// Like the module, the function lives as long as the process.
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return failing_with(kNotFound, [&] {
    const auto* kernel = static_cast<const Kernel*>(dlsym(module, name));
    require(kernel, "the module has no kernel named ", name);
    require(kernel->parameter_bytes <= kMaxParameterBytes, "the kernel's parameter has ",
            kernel->parameter_bytes, " bytes, more than ", kMaxParameterBytes);
    *function = new Function{*kernel};
  });
}

int cuFuncSetAttribute(void* function, int attribute, int value) {
  return failing_with(kInvalidValue, [&] {
    require(attribute == kAttributeMaxDynamicSharedBytes, "function attribute ", attribute,
            " is not emulated");
    require(static_cast<uint32_t>(value) <= kMaxSharedBytes, value,
            " bytes of shared memory exceed the device's limit of ", kMaxSharedBytes);
    static_cast<Function*>(function)->max_shared_bytes = value;
  });
}

// Returns when the kernel has finished.
int cuLaunchKernelEx(const void* config, void* handle, void** parameters, void** extra) {
  const Function& function = *static_cast<const Function*>(handle);
  alignas(kTensorMapAlignment) std::byte storage[kMaxParameterBytes];
  const std::span parameter(storage, function.kernel.parameter_bytes);
  std::optional<Launch> launch;
  const int status = failing_with(kInvalidValue, [&] {
    require(parameters && !extra, "only an array of parameters is emulated");
    std::memcpy(parameter.data(), parameters[0], parameter.size());
    launch.emplace(checked_launch(*static_cast<const LaunchConfig*>(config), function, parameter));
  });
  if (status != kSuccess) return status;
  ++launches;
  const DefaultFloatEnvironment environment;
  return failing_with(kLaunchFailed, [&] { run(*launch); });
}

int cuTensorMapEncodeTiled(void* destination, unsigned type, uint32_t rank, void* address,
                           const uint64_t* extents, const uint64_t* strides, const uint32_t* box,
                           const uint32_t* element_strides, unsigned interleave, unsigned swizzle,
                           unsigned l2_promotion, unsigned fill) {
  return failing_with(kInvalidValue, [&] {
    require(reinterpret_cast<uintptr_t>(destination) % kTensorMapAlignment == 0,
            "the tensor map is not aligned to 64 bytes");
    require(reinterpret_cast<uintptr_t>(address) % kChunkBytes == 0,
            "the tensor is not aligned to 16 bytes");
    require(type < std::size(kElementBytes), "there is no data type ", type);
    require(swizzle < std::size(kSwizzleBytes), "there is no swizzle ", swizzle);
    require(l2_promotion <= 3, "there is no L2 promotion ", l2_promotion);
    require(rank >= 1 && rank <= TensorMap::kMaxRank, "rank ", rank, " is outside 1 to 5");
    require(interleave == 0 && fill == 0, "interleaving and NaN fill are not emulated");

    TensorMap map{.address = static_cast<char*>(address),
                  .rank = static_cast<uint16_t>(rank),
                  .swizzle_bytes = kSwizzleBytes[swizzle]};
    for (uint32_t i = 0; i < rank; ++i) {
      require(extents[i] >= 1 && extents[i] <= uint64_t{1} << 32, "extent ", extents[i],
              " is outside 1 to 2^32");
      require(i == 0 || (strides[i - 1] % kChunkBytes == 0 && strides[i - 1] < uint64_t{1} << 40),
              "the stride of dimension ", i, " is not a multiple of 16 bytes below 2^40");
      require(box[i] >= 1 && box[i] <= 256, "box extent ", box[i], " is outside 1 to 256");
      require(element_strides[i] >= 1 && element_strides[i] <= 8, "element stride ",
              element_strides[i], " is outside 1 to 8");
      require(i == 0 || element_strides[i] == 1, "skipping elements is not emulated");
      map.extents[i] = extents[i];
      map.strides[i] = i == 0 ? kElementBytes[type] : strides[i - 1];
      map.box[i] = box[i];
    }
    const uint32_t line_bytes = box[0] * kElementBytes[type];
    require(line_bytes % kChunkBytes == 0, "a line of the box has ", line_bytes,
            " bytes, not a multiple of 16");
    require(swizzle == 0 || line_bytes <= map.swizzle_bytes, "a line of the box has ", line_bytes,
            " bytes, more than its swizzle of ", map.swizzle_bytes);
    std::memcpy(destination, &map, sizeof(map));
  });
}

// For tests; no part of libcuda.
uint64_t jax_mma_emulator_launch_count() { return launches; }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace jax_mma::emulator
