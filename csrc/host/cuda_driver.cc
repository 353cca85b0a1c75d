#include "cuda_api.h"
#include "driver.h"
#include "library.h"

namespace jax_mma {
namespace {

cuda::TensorMapType tensor_map_type(uint32_t element_bytes) {
  switch (element_bytes) {
    case 1: return cuda::kUint8;
    case 2: return cuda::kUint16;
    case 4: return cuda::kUint32;
    case 8: return cuda::kUint64;
  }
  throw MalformedRecord("no tensor map has that element size");
}

cuda::TensorMapSwizzle tensor_map_swizzle(uint32_t swizzle_bytes) {
  switch (swizzle_bytes) {
    case 0: return cuda::kSwizzleNone;
    case 32: return cuda::kSwizzle32;
    case 64: return cuda::kSwizzle64;
    case 128: return cuda::kSwizzle128;
  }
  throw MalformedRecord("no tensor map has that swizzle");
}

template <class Use>
void with_config(const Record::Header& launch, cuda::Stream stream, Use use) {
  cuda::LaunchAttribute cluster{cuda::kLaunchClusterDimension, {launch.cluster_ctas, 1, 1}};
  const cuda::LaunchConfig config{.grid = {launch.ctas, 1, 1},
                                  .block = {launch.threads, 1, 1},
                                  .shared_bytes = launch.smem_bytes,
                                  .stream = stream,
                                  .attributes = &cluster,
                                  .attribute_count = launch.cluster_ctas > 1 ? 1u : 0u};
  use(&config);
}

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(const std::string& library) : library_(library) {}

  // XLA makes the device's context current around a call. Unlike asking the stream, this is safe
  // while a graph is being captured.
  Device current_device() const override {
    cuda::Context context = nullptr;
    get_context_(&context);
    return context;
  }

  Kernel load(std::string_view binary, const Record::Header& launch) const override {
    // An attribute's bytes have no particular alignment, and the driver parses them as ELF.
    const std::string image(binary);
    cuda::Module module = nullptr;
    cuda::Function function = nullptr;
    load_module_(&module, image.c_str());
    get_function_(&function, module, kKernelName);
    set_attribute_(function, cuda::kFunctionMaxDynamicSharedBytes,
                   static_cast<int>(launch.smem_bytes));
    return function;
  }

  void encode(const Record::TensorMap& tensor, void* address, void* map) const override {
    const uint64_t extents[] = {tensor.extents[0], tensor.extents[1], tensor.extents[2]};
    const uint64_t line_bytes = extents[0] * tensor.element_bytes;
    const uint64_t strides[] = {line_bytes, line_bytes * extents[1]};
    const uint32_t box[] = {tensor.box[0], tensor.box[1], 1};
    const uint32_t every_element[] = {1, 1, 1};
    encode_tiled_(map, tensor_map_type(tensor.element_bytes), 3u, address, extents, strides, box,
                  every_element, cuda::kInterleaveNone, tensor_map_swizzle(tensor.swizzle_bytes),
                  cuda::kL2Promotion256Bytes, cuda::kFillWithZeros);
  }

  uint32_t resident_clusters(Kernel kernel, const Record::Header& launch) const override {
    int clusters = 0;
    with_config(launch, nullptr,
                [&](const auto* config) { count_clusters_(&clusters, kernel, config); });
    return static_cast<uint32_t>(clusters);
  }

  void launch(Kernel kernel, const Record::Header& launch, void* parameter,
              Stream stream) const override {
    with_config(launch, stream,
                [&](const auto* config) { launch_kernel_(config, kernel, &parameter, nullptr); });
  }

 private:
  Library library_;
  DescribeStatus describe_ =
      [name_of = library_.find<cuda::cuGetErrorName>("cuGetErrorName")](int status) {
        const char* name = nullptr;
        name_of(status, &name);
        return name;
      };
  CheckedFunction<cuda::cuCtxGetCurrent> get_context_{library_, "cuCtxGetCurrent", describe_};
  CheckedFunction<cuda::cuModuleLoadData> load_module_{library_, "cuModuleLoadData", describe_};
  CheckedFunction<cuda::cuModuleGetFunction> get_function_{library_, "cuModuleGetFunction",
                                                           describe_};
  CheckedFunction<cuda::cuFuncSetAttribute> set_attribute_{library_, "cuFuncSetAttribute",
                                                           describe_};
  CheckedFunction<cuda::cuTensorMapEncodeTiled> encode_tiled_{library_, "cuTensorMapEncodeTiled",
                                                              describe_};
  CheckedFunction<cuda::cuOccupancyMaxActiveClusters> count_clusters_{
      library_, "cuOccupancyMaxActiveClusters", describe_};
  CheckedFunction<cuda::cuLaunchKernelEx> launch_kernel_{library_, "cuLaunchKernelEx", describe_};
};

}  // namespace

std::unique_ptr<Driver> open_cuda_driver(const std::string& library) {
  return std::make_unique<CudaDriver>(library);
}

}  // namespace jax_mma
