// Runs one warp-level instruction once, for jax_mma.fragment.
//
// Operands arrive as [thread][word] and go into registers as they are. No lane map is involved, so
// the result shows the hardware's own.
#pragma once

#include "arch/memory.cuh"
#include "common/numbers.cuh"

namespace jax_mma {

struct ProbeParameters {
  const uint32_t *a, *b, *c, *index;
  uint32_t* result;
};

template <class Registers>
JAX_MMA_DEVICE Registers load_registers(const uint32_t* all_threads) {
  constexpr uint32_t kWords = sizeof(Registers) / 4;
  Words<kWords> words;
#pragma unroll
  for (uint32_t i = 0; i < kWords; ++i) {
    words[i] = arch::load_global(all_threads + kWords * arch::thread_index() + i);
  }
  return arch::bit_cast<Registers>(words);
}

template <class Registers>
JAX_MMA_DEVICE void store_registers(uint32_t* all_threads, const Registers& registers) {
  constexpr uint32_t kWords = sizeof(Registers) / 4;
  const auto words = arch::bit_cast<Words<kWords>>(registers);
#pragma unroll
  for (uint32_t i = 0; i < kWords; ++i) {
    arch::store_global(all_threads + kWords * arch::thread_index() + i, words[i]);
  }
}

template <uint32_t kThreads>
JAX_MMA_DEVICE void copy_to_smem(arch::SmemAddress to, const uint32_t* from, uint32_t bytes) {
  for (uint32_t word = arch::thread_index(); word < bytes / 4; word += kThreads) {
    arch::store_smem(to + 4 * word, arch::load_global(from + word));
  }
}

template <class Config>
struct RegisterProbe {
  using Instruction = typename Config::Instruction;
  using Parameters = ProbeParameters;

  static JAX_MMA_DEVICE void run(const Parameters& parameters) {
    const auto a = load_registers<Words<Instruction::kAWords>>(parameters.a);
    const auto b = load_registers<Words<Instruction::kBWords>>(parameters.b);
    auto c = load_registers<typename Instruction::Accumulator>(parameters.c);
    const uint32_t index = Instruction::kSparse ? load_registers<uint32_t>(parameters.index) : 0;
    Instruction::template multiply<Config::kSet, Config::kBlock, Config::kCbsz>(c, a, b, index);
    store_registers(parameters.result, c);
  }
};

// wmma has no specified lane map, so its operands arrive as matrices: A and C by rows, B by
// columns.
template <class Config>
struct WmmaProbe {
  using Instruction = typename Config::Instruction;
  using Parameters = ProbeParameters;

  static JAX_MMA_DEVICE void run(const Parameters& parameters) {
    const arch::SmemAddress a_start = arch::smem_start(), b_start = a_start + Config::kABytes,
                            c_start = b_start + Config::kBBytes;
    copy_to_smem<Config::kThreads>(a_start, parameters.a, Config::kABytes);
    copy_to_smem<Config::kThreads>(b_start, parameters.b, Config::kBBytes);
    copy_to_smem<Config::kThreads>(c_start, parameters.c, Config::kCBytes);
    arch::sync_cta();

    Words<Instruction::kAWords> a;
    Words<Instruction::kBWords> b;
    typename Instruction::Accumulator c;
    Instruction::load_a(a, a_start, Config::kK);
    Instruction::load_b(b, b_start, Config::kK);
    Instruction::load_c(c, c_start, Config::kN);
    Instruction::template multiply<0, Instruction::kNoBroadcast>(c, a, b, 0);
    Instruction::template store<false>(c_start, Config::kN, c);
    arch::sync_cta();

    for (uint32_t word = arch::thread_index(); word < Config::kCBytes / 4;
         word += Config::kThreads) {
      arch::store_global(parameters.result + word, arch::load_smem<uint32_t>(c_start + 4 * word));
    }
  }
};

}  // namespace jax_mma
