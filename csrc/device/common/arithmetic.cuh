// Small helpers for sizes, and the few pieces of the standard library that NVRTC lacks.
#pragma once

#include "arch/base.cuh"
#include "target.cuh"

namespace jax_mma {

JAX_MMA_DEVICE constexpr uint32_t min(uint32_t a, uint32_t b) { return a < b ? a : b; }
JAX_MMA_DEVICE constexpr uint32_t max(uint32_t a, uint32_t b) { return a > b ? a : b; }

JAX_MMA_DEVICE constexpr uint32_t ceil_div(uint32_t value, uint32_t divisor) {
  return (value + divisor - 1) / divisor;
}

JAX_MMA_DEVICE constexpr uint32_t round_up(uint32_t value, uint32_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;

template <bool kFirst, class First, class Second>
struct Conditional {
  using Type = First;
};
template <class First, class Second>
struct Conditional<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using conditional_t = typename Conditional<kFirst, First, Second>::Type;

template <class T, uint32_t kCount>
struct Array {
  T values[kCount];

  JAX_MMA_DEVICE T& operator[](uint32_t index) { return values[index]; }
  JAX_MMA_DEVICE const T& operator[](uint32_t index) const { return values[index]; }
};

template <uint32_t kCount>
using Words = Array<uint32_t, kCount>;

// Returns `words` with zeros appended, up to kCount.
template <uint32_t kCount, uint32_t kAll>
JAX_MMA_DEVICE Words<kCount> padded(Words<kAll> words) {
  Words<kCount> result = {};
#pragma unroll
  for (uint32_t i = 0; i < kAll; ++i) result[i] = words[i];
  return result;
}

template <uint32_t kIndex>
struct Index {
  JAX_MMA_DEVICE constexpr operator uint32_t() const { return kIndex; }
};

// Builds the list of a loop's indices by inheritance, so that the calls nest only one deep. NVRTC
// optimises each level of nested calls anew, which makes recursion slow to compile.
template <uint32_t kLeft, uint32_t kBegin, uint32_t... kIndices>
struct Loop : Loop<kLeft - 1, kBegin, kBegin + kLeft - 1, kIndices...> {};

template <uint32_t kBegin, uint32_t... kIndices>
struct Loop<0, kBegin, kIndices...> {
  template <class Body>
  static JAX_MMA_DEVICE void run(Body body) {
    (body(Index<kIndices>{}), ...);
  }
};

// A loop whose index is a constant, and can be a template argument.
template <uint32_t kEnd, uint32_t kBegin = 0, class Body>
JAX_MMA_DEVICE void unrolled(Body body) {
  Loop<max(kEnd, kBegin) - kBegin, kBegin>::run(body);
}

}  // namespace jax_mma
