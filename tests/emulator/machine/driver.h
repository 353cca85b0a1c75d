// What the stand-ins for libcuda and libamdhip64 share: errors, modules and launches.
#pragma once

#include <atomic>
#include <functional>

#include "cluster.h"

namespace jax_mma::emulator {

struct Status {
  int code;
  const char* name;
};

constexpr int kSuccess = 0;

// Runs `action`. If that throws, returns the status and makes it the calling thread's last error.
int failing_with(Status status, const std::function<void()>& action);

// Its name, and what went wrong. Null unless `code` is that of the calling thread's last error.
const char* describe_last_error(int code);

// An image is the path of a shared object. It stays loaded as long as the process lives.
void* load_module(const void* image);
const Kernel& find_kernel(void* module, const char* name);

// Never freed, like its module.
struct Function {
  const Kernel& kernel;
  std::atomic<uint32_t> max_shared_bytes;
};

struct Dimensions {
  unsigned x, y, z;
};

uint32_t length(const char* what, Dimensions dimensions, uint32_t limit);

struct LaunchRequest {
  Dimensions grid, block;
  uint32_t cluster_blocks = 1, shared_bytes;
  const LaunchBuffers* stream;
  const void* parameter;
};

// Returns when the kernel has finished: with `refused` if `read_request` throws or the request is
// illegal, and with `failed` at a fault in the kernel.
int launch(const Function& function, Status refused, Status failed,
           const std::function<LaunchRequest()>& read_request);

}  // namespace jax_mma::emulator
