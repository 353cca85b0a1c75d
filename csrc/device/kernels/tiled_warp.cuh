// One warp's part of the tile: a grid of accumulators, for any warp-level instruction.
//
// Config::Fragments says how the instruction, or a few in a row, cover kM x kN x kK elements, with
// the lane layouts A, B, C and Index from the catalog. As in the Hopper kernel, rounds of products
// may be promoted to longer sums, and operands may be sums of bf16 parts.
#pragma once

#include "arch/scheduling.cuh"
#include "kernels/tiled_stage.cuh"

namespace jax_mma {

template <class Config>
class WarpProduct {
  using Instruction = typename Config::Instruction;
  using Fragments = typename Config::Fragments;
  using Stage = TiledStage<Config>;
  using WeightTile = typename Stage::WeightTile;
  using TokenTile = typename Stage::TokenTile;
  using Sum = typename Config::Sum;

 public:
  static constexpr uint32_t kRows = Config::kRows / Config::kRowWarps;
  static constexpr uint32_t kTokens = Config::kTokens / Config::kTokenWarps;
  static constexpr uint32_t kDown = kRows / Fragments::kM, kAcross = kTokens / Fragments::kN;
  static_assert(kDown * Fragments::kM == kRows && kAcross * Fragments::kN == kTokens);
  static_assert(Config::kRoundDepth % Fragments::kK == 0 &&
                Config::kGroupDepth % Config::kRoundDepth == 0);
  static_assert(!(Instruction::kOpaque && Config::kPromotes), "wmma does not say where a row lies");

  JAX_MMA_DEVICE WarpProduct(uint32_t row, uint32_t token) : row_(row), token_(token) {}

  // Adds a stage's product to the sums. `meanwhile` runs once, when the last fragments have been
  // requested: the compiler cannot tell that its stores go to another stage, and keeps this order.
  template <class Meanwhile>
  JAX_MMA_DEVICE void multiply(arch::SharedAddress stage, Meanwhile meanwhile) {
    constexpr uint32_t kLoads = Config::kProducts * Config::kDepth / Fragments::kK;
    uint32_t loads_left = kLoads;
    const auto once = [&] {
      if (--loads_left == 0) meanwhile();
    };
#pragma unroll
    for (uint32_t round = 0; round < Stage::kRounds; ++round) {
      if constexpr (Config::kFinestGrade > 0) {
        multiply_grades(stage, round, 1, Config::kFinestGrade, once);
        add_to_sums(stage, round, true);
      }
      multiply_grades(stage, round, 0, 0, once);
      if constexpr (Config::kPromotes) add_to_sums(stage, round, false);
    }
    arch::interleave_products<kLoads * kDown * kAcross * Fragments::kRepeats *
                              Fragments::kPasses>();
  }

  // Stores one fragment of sums, whose first element goes to `start`, in the order of Strip.
  template <class Strip>
  JAX_MMA_DEVICE void store(arch::SharedAddress start, uint32_t down, uint32_t across) const {
    if constexpr (Instruction::kOpaque) {
      Instruction::template store<Config::kOutputRowsContiguous>(
          start, Strip::kLineBytes / sizeof(Sum), accumulators_[down][across][0]);
    } else {
      using C = typename Fragments::C;
      start += Strip::offset(C::row(arch::lane_index(), 0), C::column(arch::lane_index(), 0));
#pragma unroll
      for (uint32_t value = 0; value < kValues; ++value) {
        const arch::SharedAddress address =
            start + Strip::offset(C::row(0, value), C::column(0, value));
        if constexpr (Config::kPromotes) {
          arch::store_shared(address, sums_[down][across][value]);
        } else {
          arch::store_shared(address, accumulated(down, across, value));
        }
      }
    }
  }

 private:
  static constexpr uint32_t kValues = Fragments::kM * Fragments::kN / arch::kWarpThreads;
  static constexpr uint32_t kDepthPerValue = Instruction::kSparse ? 2 : 1;
  using A = Words<Instruction::kAWords * Fragments::kRepeats>;
  using B = Words<Instruction::kBWords * Fragments::kRepeats>;

  JAX_MMA_DEVICE auto accumulated(uint32_t down, uint32_t across, uint32_t value) const {
    constexpr uint32_t kPassValues = kValues / Fragments::kPasses;
    using Values = Array<typename Instruction::C, kPassValues>;
    return arch::bit_cast<Values>(
        accumulators_[down][across][value / kPassValues])[value % kPassValues];
  }

  // The products of parts i and j are graded by i + j: each grade is 256 times smaller.
  template <class Meanwhile>
  JAX_MMA_DEVICE void multiply_grades(arch::SharedAddress stage, uint32_t round, uint32_t coarsest,
                                      uint32_t finest, Meanwhile meanwhile) {
#pragma unroll
    for (uint32_t i = Config::Weight::kParts * Config::Tokens::kParts; i-- > 0;) {
      const uint32_t weight_part = i / Config::Tokens::kParts,
                     token_part = i % Config::Tokens::kParts;
      if (weight_part + token_part < coarsest || weight_part + token_part > finest) continue;
#pragma unroll
      for (uint32_t depth = 0; depth < Config::kRoundDepth; depth += Fragments::kK) {
        multiply_fragments(stage, weight_part, token_part, round * Config::kRoundDepth + depth,
                           meanwhile);
      }
    }
  }

  template <class Meanwhile>
  JAX_MMA_DEVICE void multiply_fragments(arch::SharedAddress stage, uint32_t weight_part,
                                         uint32_t token_part, uint32_t depth, Meanwhile meanwhile) {
    A a[kDown];
    B b[kAcross];
    uint32_t indices[kDown] = {};
    const auto load_rows = [&](uint32_t down) {
      const uint32_t row = down * Fragments::kM;
      a[down] = load_a(
          stage + WeightTile::offset(row_, 0) +
          (weight_part * WeightTile::kBytes + WeightTile::offset(row, depth / kDepthPerValue)));
      if constexpr (Instruction::kSparse) {
        using IndexTile = typename Stage::IndexTile;
        const arch::SharedAddress start = stage + IndexTile::offset(row_, 0) +
                                          (Stage::kIndexOffset + IndexTile::offset(row, depth));
        indices[down] = IndexTile::template load<typename Fragments::Index>(start) ^
                        Config::Pipeline::kIndexFlipLeft;
      }
    };
    // In the order of their first use.
    load_rows(0);
#pragma unroll
    for (uint32_t across = 0; across < kAcross; ++across) {
      const uint32_t offset = Stage::kTokenOffset + token_part * TokenTile::kBytes +
                              TokenTile::offset(across * Fragments::kN, depth);
      b[across] = load_b(stage + TokenTile::offset(token_, 0) + offset);
    }
#pragma unroll
    for (uint32_t down = 1; down < kDown; ++down) load_rows(down);
    meanwhile();

    // Successive instructions go to different accumulators, so that none waits for the last.
#pragma unroll
    for (uint32_t down = 0; down < kDown; ++down) {
      unrolled<Fragments::kRepeats * Fragments::kPasses>([&](auto turn) {
        constexpr uint32_t kRepeat = decltype(turn)::kValue / Fragments::kPasses;
        constexpr int32_t kPass = decltype(turn)::kValue % Fragments::kPasses;
        constexpr uint32_t kAWords = Instruction::kAWords, kBWords = Instruction::kBWords;
#pragma unroll
        for (uint32_t across = 0; across < kAcross; ++across) {
          Instruction::template multiply<
              kRepeat, Fragments::kPasses == 1 ? Instruction::kNoBroadcast : kPass>(
              accumulators_[down][across][kPass], padded<kAWords, kRepeat * kAWords>(a[down]),
              padded<kBWords, kRepeat * kBWords>(b[across]), indices[down]);
        }
      });
    }
  }

  static JAX_MMA_DEVICE A load_a(arch::SharedAddress start) {
    if constexpr (Instruction::kOpaque) {
      A a;
      Instruction::load_a(a, start, WeightTile::kLineBytes * 8 / WeightTile::kBits);
      return a;
    } else {
      return WeightTile::template load<typename Fragments::A>(start);
    }
  }

  static JAX_MMA_DEVICE B load_b(arch::SharedAddress start) {
    if constexpr (Instruction::kOpaque) {
      B b;
      Instruction::load_b(b, start, TokenTile::kLineBytes * 8 / TokenTile::kBits);
      return b;
    } else {
      return TokenTile::template load<typename Fragments::B>(start);
    }
  }

  // Moves the accumulators into the sums, and clears them.
  JAX_MMA_DEVICE void add_to_sums(arch::SharedAddress stage, uint32_t round, bool only_if_finite) {
    using C = typename Fragments::C;
    const arch::SharedAddress scales =
        stage + Stage::scale_offset(round, row_ + C::row(arch::lane_index(), 0));
#pragma unroll
    for (uint32_t down = 0; down < kDown; ++down) {
#pragma unroll
      for (uint32_t value = 0; value < kValues; ++value) {
        const uint32_t row = down * Fragments::kM + C::row(0, value);
        const float scale = Config::kGroupDepth ? arch::load_shared<float>(scales + 4 * row) : 1;
#pragma unroll
        for (uint32_t across = 0; across < kAcross; ++across) {
          promote(sums_[down][across][value], accumulated(down, across, value), scale,
                  only_if_finite);
        }
      }
#pragma unroll
      for (uint32_t i = 0; i < kAcross * Fragments::kPasses; ++i) {
        accumulators_[down][i / Fragments::kPasses][i % Fragments::kPasses] =
            typename Instruction::Accumulator{};
      }
    }
  }

  uint32_t row_, token_;
  typename Instruction::Accumulator accumulators_[kDown][kAcross][Fragments::kPasses] = {};
  Sum sums_[kDown][kAcross][kValues] = {};  // used only if Config::kPromotes
};

}  // namespace jax_mma
