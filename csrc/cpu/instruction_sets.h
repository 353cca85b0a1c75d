// The builds of kernel.cc, and which of them this processor can run.
#pragma once

#include <string_view>
#include <vector>

#include "product.h"

namespace jax_mma::cpu {

struct InstructionSet {
  std::string_view name;
  Kernel (*kernel_for)(Variant);  // gives nulls for a variant that the build lacks
};

// The fastest comes first.
const std::vector<InstructionSet>& supported_instruction_sets();

}  // namespace jax_mma::cpu
