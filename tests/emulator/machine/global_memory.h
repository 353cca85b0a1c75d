// The buffers of one launch: a kernel reads only its operands, and writes all of its results.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace jax_mma::emulator {

struct Buffer {
  const char* data;
  size_t bytes;
};

// The driver's interface has no place for buffer sizes, but it leaves to the driver what a stream
// is. Here a stream is a pointer to this.
struct LaunchBuffers {
  const Buffer* buffers;  // the operands, then the results
  size_t operand_count, result_count;
};

void require_aligned(const void* address, size_t bytes);

class GlobalMemory {
 public:
  explicit GlobalMemory(const LaunchBuffers& launch);

  void read(const void* address, void* value, size_t bytes) const;
  void write(void* address, const void* value, size_t bytes);
  void require_results_written() const;

 private:
  std::string locate(const void* address) const;

  std::span<const Buffer> operands_, results_;
  std::vector<std::vector<bool>> written_;  // by result and byte
};

}  // namespace jax_mma::emulator
