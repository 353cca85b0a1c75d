// The product, for 2:4 and dense weights. This file is compiled once for each instruction set, and
// chooses the loops and the arithmetic.
//
// The order of the additions depends on the weight's shape and on whether there is one token, so
// any division of the work gives the same bits.
#include <type_traits>

#include "epilogue.h"
#include "line_loop.h"
#include "row_loop.h"
#include "tile_loop.h"

namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET {
namespace {

template <Layout kLayout, Type kWeight, class Arithmetic, bool kHasZeroPoints>
using SingleLoop =
    std::conditional_t<kLayout == Layout::kMMajor, LineLoop<kWeight, Arithmetic, kHasZeroPoints>,
                       RowLoop<kLayout, kWeight, Arithmetic, kHasZeroPoints>>;

template <Layout kLayout, Type kWeight, class Arithmetic>
void sum(const Product& product, const Totals& totals, bool with_headroom) {
  totals.clear();
  if (product.token_count > 1 || with_headroom) {
    TileLoop<kLayout, kWeight, Arithmetic>::sum(product, totals, with_headroom);
  } else if (product.zero_points.buffer) {
    SingleLoop<kLayout, kWeight, Arithmetic, kTakesZeroPoints<kWeight>>::sum(product, totals);
  } else {
    // Unsigned bytes are rarely without zero points, and have no loops of their own for that.
    SingleLoop<kLayout, kWeight, Arithmetic, kWeight == Type::kU8>::sum(product, totals);
  }
}

template <Layout kLayout, Type kWeight, class Arithmetic>
constexpr Kernel kKernel{pack<Arithmetic, kSplitsEvenAndOdd<kLayout, kWeight>>,
                         [](const Problem& problem, const Task& task) {
                           run_task(problem, task, sum<kLayout, kWeight, Arithmetic>);
                         }};

template <Layout kLayout, Type kWeight>
Kernel kernel_for(Type packed) {
  using enum Type;
#ifdef JAX_MMA_HAS_BF16_DOTS
  if constexpr (kWeight == kBF16 || bits_of(kWeight) <= 8) {
    if (packed == kBF16) return kKernel<kLayout, kWeight, Bf16Arithmetic>;
  }
#endif
#ifdef JAX_MMA_HAS_INTEGER_DOTS
  if constexpr (kWeight == kS4 || (kWeight == kS8 && kHasVnni)) {
    if (packed == kS8) return kKernel<kLayout, kWeight, Int8Arithmetic>;
  }
  if constexpr (kWeight == kS8 || kWeight == kU8) {
    if (packed == kS16) return kKernel<kLayout, kWeight, Int16Arithmetic>;
  }
#endif
  return packed == kF32 ? kKernel<kLayout, kWeight, FloatArithmetic> : Kernel{};
}

template <Layout kLayout>
Kernel kernel_for(Variant variant) {
  using enum Type;
  const auto [layout, weight, has_zero_points, packed] = variant;
  if (weight == kF32) return kernel_for<kLayout, kF32>(packed);
  if (weight == kF16) return kernel_for<kLayout, kF16>(packed);
  if (weight == kBF16) return kernel_for<kLayout, kBF16>(packed);
  if (weight == kE4M3) return kernel_for<kLayout, kE4M3>(packed);
  if (weight == kE5M2) return kernel_for<kLayout, kE5M2>(packed);
  if (weight == kS8 && !has_zero_points) return kernel_for<kLayout, kS8>(packed);
  if (weight == kS8 || weight == kU8) return kernel_for<kLayout, kU8>(packed);
  return bits_of(weight) == 4 ? kernel_for<kLayout, kS4>(packed) : Kernel{};
}

}  // namespace

Kernel kernel_for(Variant variant) {
  using enum Layout;
  if (variant.layout == kSparse) return kernel_for<kSparse>(variant);
  return variant.layout == kKMajor ? kernel_for<kKMajor>(variant) : kernel_for<kMMajor>(variant);
}

}  // namespace jax_mma::cpu::JAX_MMA_INSTRUCTION_SET
