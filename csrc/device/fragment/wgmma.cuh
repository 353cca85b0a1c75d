// Runs one wgmma once, for jax_mma.fragment. A, C and the index are raw registers, as in
// fragment.cuh. B can only lie in shared memory, and arrives as [16 bytes of k][n][byte].
#pragma once

#include "arch/tma.cuh"
#include "arch/warpgroup.cuh"
#include "fragment/warp.cuh"
#include "sm90/layouts.cuh"

namespace jax_mma {

template <class Config>
struct WgmmaProbe {
  using Instruction = typename Config::Instruction;
  using Parameters = ProbeParameters;

  static JAX_MMA_DEVICE void run(const Parameters& parameters) {
    const arch::SmemAddress b_start = arch::smem_start();
    copy_to_smem<Config::kThreads>(b_start, parameters.b, Config::kBBytes);
    arch::fence_async_proxy();
    arch::sync_cta();
    constexpr uint32_t kRunBytes = 16;
    const uint64_t b = MatrixDescriptor(b_start, Config::kN * kRunBytes, 8 * kRunBytes,
                                        MatrixDescriptor::Swizzle::kNone)
                           .advanced(0);

    auto a = load_registers<Words<4>>(parameters.a);
    auto c = load_registers<Array<typename Instruction::Accumulator, Config::kN / 2>>(parameters.c);
    uint32_t index = Instruction::kSparse ? load_registers<uint32_t>(parameters.index) : 0;
    fence_operands(a.values);
    fence_operands(c.values);
    arch::fence_operand(index);
    arch::wgmma_fence();
    if constexpr (Instruction::kSparse) {
      Instruction::template multiply<true, Config::kSet>(c.values, a.values, b, index);
    } else {
      Instruction::template multiply<true>(c.values, a.values, b);
    }
    arch::wgmma_commit();
    arch::wgmma_wait<0>();
    fence_operands(c.values);
    store_registers(parameters.result, c);
  }

 private:
  template <class Register, uint32_t kCount>
  static JAX_MMA_DEVICE void fence_operands(Register (&registers)[kCount]) {
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) arch::fence_operand(registers[i]);
  }
};

}  // namespace jax_mma
