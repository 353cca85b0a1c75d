// The scales of an A that has one for each row and each group of elements along K.
#pragma once

#include "arch/memory.cuh"
#include "common/numbers.cuh"

namespace jax_mma {

struct ScaleArray {
  const void* data;
  uint32_t groups, group_stride, m_stride;
};

// One row's scales. They are few beside A's values, so threads read them one by one from global
// memory, in whichever order they are stored.
template <class Element, uint32_t kGroupSize>
class RowScales {
 public:
  RowScales() = default;

  // Results in rows past the edge are never stored, so the last row's scales serve them.
  JAX_MMA_DEVICE RowScales(const ScaleArray& array, uint32_t matrix, uint32_t rows, uint32_t row)
      : first_(static_cast<const Element*>(array.data) + uint64_t{matrix} * rows * array.groups +
               uint64_t{min(row, rows - 1)} * array.m_stride) {}

  JAX_MMA_DEVICE Element at(const ScaleArray& array, uint32_t k) const {
    const uint32_t group = min(k / kGroupSize, array.groups - 1);
    return arch::load_global(first_ + uint64_t{group} * array.group_stride);
  }

  // Past the last group the operands are zero fill, and an infinite scale would make NaN of their
  // product. This replaces what `at` gave for such a `k` with a finite scale. It is a separate
  // function because it has to wait for the load.
  static JAX_MMA_DEVICE Element unless_past_end(Element scale, const ScaleArray& array,
                                                uint32_t k) {
    return k / kGroupSize < array.groups ? scale : Element{};
  }

 private:
  const Element* first_;
};

}  // namespace jax_mma
