// The argument types of the matrix builtins.
#pragma once

#include "arch/base.cuh"

namespace jax_mma::arch {

using Half = _Float16;
using StorageHalf = __fp16;  // the same bits; some RDNA4 builtins insist on this spelling
using BrainFloat = __bf16;

template <class Element, uint32_t kCount>
using Vector = Element __attribute__((ext_vector_type(kCount)));

}  // namespace jax_mma::arch
