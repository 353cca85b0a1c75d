#pragma once

#include <memory>
#include <string>

#include "driver.h"

namespace jax_mma {

// Opens NVIDIA's driver, or any library with its interface.
std::unique_ptr<Driver> open_cuda_driver(const std::string& library);

}  // namespace jax_mma
