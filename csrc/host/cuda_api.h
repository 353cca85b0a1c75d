// The part of the CUDA driver's C interface that the launcher uses, declared here so that building
// needs no SDK. A test compares these declarations with cuda.h.
#pragma once

#include <cstdint>

namespace jax_mma::cuda {

using Result = int;
using Context = void*;
using Module = void*;
using Function = void*;
using Stream = void*;

constexpr int kFunctionMaxDynamicSharedBytes = 8;
constexpr int kLaunchClusterDimension = 4;
constexpr int kInterleaveNone = 0;
constexpr int kL2Promotion256Bytes = 3;
constexpr int kFillWithZeros = 0;

enum TensorMapType : int { kUint8 = 0, kUint16 = 1, kUint32 = 2, kUint64 = 4 };
enum TensorMapSwizzle : int { kSwizzleNone = 0, kSwizzle32 = 1, kSwizzle64 = 2, kSwizzle128 = 3 };

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// Each type is that of the driver's function of the same name.
using cuGetErrorName = Result(Result error, const char** name);
using cuCtxGetCurrent = Result(Context* context);
using cuModuleLoadData = Result(Module* module, const void* image);
using cuModuleGetFunction = Result(Function* function, Module module, const char* name);
using cuFuncSetAttribute = Result(Function function, int attribute, int value);
using cuLaunchKernelEx = Result(const LaunchConfig* config, Function function, void** parameters,
                                void** extra);
using cuOccupancyMaxActiveClusters = Result(int* clusters, Function function,
                                            const LaunchConfig* config);
using cuTensorMapEncodeTiled = Result(void* map, TensorMapType type, uint32_t rank, void* address,
                                      const uint64_t* extents, const uint64_t* strides,
                                      const uint32_t* box, const uint32_t* element_strides,
                                      int interleave, TensorMapSwizzle swizzle, int l2_promotion,
                                      int fill);

}  // namespace jax_mma::cuda
