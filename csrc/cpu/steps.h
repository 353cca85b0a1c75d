// The epilogue as data: elementwise steps, each of which reads the results of earlier ones.
#pragma once

#include <cstdint>

namespace jax_mma::cpu {

// These are named after primitives of jax.lax, in the order of jax_mma/plan/cpu_epilogue.py.
// clang-format off
enum class Operation : int32_t {
  kSum, kTerm, kConstant,
  kAdd, kSub, kMul, kDiv, kNeg, kAbs, kSquare, kIntegerPow, kMax, kMin, kClamp,
  kExp, kLogistic, kTanh, kErf, kErfc,
  kEq, kNe, kLt, kLe, kGt, kGe, kIsFinite, kAnd, kOr, kNot, kSelectN, kConvertElementType,
  kCount
};
// clang-format on

// Its result is f32, or a boolean as a mask of 32 bits.
struct Step {
  Operation operation;
  int32_t arguments[3];  // earlier steps; unused ones are 0
  int32_t number;        // of the weight or the term, a constant's bits, or an exponent
};

inline constexpr int kMaxSteps = 64;

}  // namespace jax_mma::cpu
