// The functions of libcuda that the launcher calls, as cuda.h documents them.
#include <cstring>
#include <iterator>

#include "driver.h"
#include "tensor_map.h"

namespace jax_mma::emulator {
namespace {

constexpr Status kInvalidValue{1, "CUDA_ERROR_INVALID_VALUE"};
constexpr Status kInvalidImage{200, "CUDA_ERROR_INVALID_IMAGE"};
constexpr Status kNotFound{500, "CUDA_ERROR_NOT_FOUND"};
constexpr Status kLaunchFailed{719, "CUDA_ERROR_LAUNCH_FAILED"};

constexpr int kAttributeMaxDynamicSharedBytes = 8;
constexpr int kAttributeClusterDimension = 4;

constexpr uint32_t kDefaultSharedBytes = 48 << 10;
constexpr uint32_t kMaxClusterBlocks = 8;
constexpr uint32_t kSms = 132;  // Only the count of resident clusters depends on this.

// By CUtensorMapDataType and CUtensorMapSwizzle. Later enumerators are for later GPUs.
constexpr uint32_t kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
constexpr uint16_t kSwizzleBytes[] = {0, 32, 64, 128};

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

uint32_t cluster_blocks(const LaunchConfig& config, const Processor& processor) {
  uint32_t blocks = 1;
  for (const LaunchAttribute& attribute : std::span(config.attributes, config.attribute_count)) {
    require(attribute.id == kAttributeClusterDimension, "launch attribute ", attribute.id,
            " is not emulated");
    blocks = length("cluster", attribute.value.cluster, processor.sm >= 90 ? kMaxClusterBlocks : 1);
  }
  return blocks;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// The name of the calling thread's last error goes on to describe it.
int cuGetErrorName(int error, const char** name) {
  *name = error == kSuccess ? "CUDA_SUCCESS" : describe_last_error(error);
  return *name ? kSuccess : kInvalidValue.code;
}

int cuCtxGetCurrent(void** context) {
  static char only_context;
  *context = &only_context;
  return kSuccess;
}

int cuModuleLoadData(void** module, const void* image) {
  return failing_with(kInvalidImage, [&] { *module = load_module(image); });
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  return failing_with(kNotFound, [&] {
    const Kernel& kernel = find_kernel(module, name);
    require(kernel.processor.sm != 0, "libcuda cannot run a kernel for ", kernel.processor.name);
    *function = new Function{kernel, kDefaultSharedBytes};
  });
}

int cuFuncSetAttribute(void* handle, int attribute, int value) {
  Function& function = *static_cast<Function*>(handle);
  const uint32_t limit = function.kernel.processor.shared_bytes;
  return failing_with(kInvalidValue, [&] {
    require(attribute == kAttributeMaxDynamicSharedBytes, "function attribute ", attribute,
            " is not emulated");
    require(static_cast<uint32_t>(value) <= limit, value,
            " bytes of shared memory exceed the device's limit of ", limit);
    function.max_shared_bytes = value;
  });
}

int cuOccupancyMaxActiveClusters(int* clusters, void* handle, const void* configuration) {
  const Kernel& kernel = static_cast<const Function*>(handle)->kernel;
  const auto& config = *static_cast<const LaunchConfig*>(configuration);
  return failing_with(kInvalidValue, [&] {
    *clusters = kSms * kernel.ctas_per_sm / cluster_blocks(config, kernel.processor);
  });
}

int cuLaunchKernelEx(const void* configuration, void* handle, void** parameters, void** extra) {
  const auto& config = *static_cast<const LaunchConfig*>(configuration);
  const auto& function = *static_cast<const Function*>(handle);
  return launch(function, kInvalidValue, kLaunchFailed, [&] {
    require(parameters && !extra, "only an array of parameters is emulated");
    return LaunchRequest{.grid = config.grid,
                         .block = config.block,
                         .cluster_blocks = cluster_blocks(config, function.kernel.processor),
                         .shared_bytes = config.shared_bytes,
                         .stream = config.stream,
                         .parameter = parameters[0]};
  });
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
      require(extents[i] >= 1 && extents[i] <= uint64_t{1} << 31, "extent ", extents[i],
              " is outside 1 to 2^31");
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

}  // extern "C"
#pragma GCC visibility pop

}  // namespace jax_mma::emulator
