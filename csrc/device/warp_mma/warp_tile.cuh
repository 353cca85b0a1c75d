// One warp's rectangle of the tile: a grid of accumulators, for any warp-level instruction.
//
// Config::Fragments says how the instruction, or a few in a row, cover kM x kN x kK elements, with
// the lane layouts A, B, C and Index from the catalog. As in the sm_90 kernel, each interval's
// result may be promoted, and operands may be sums of bf16 parts.
//
// In a gate, the warp has the same kM rows of both weights: the first half of its fragments along M
// are the gate weight's, and the second half the up weight's.
#pragma once

#include "arch/scheduling.cuh"
#include "warp_mma/issue_order.cuh"

namespace jax_mma {

template <class Config>
class WarpTile {
  using Instruction = typename Config::Instruction;
  using Fragments = typename Config::Fragments;
  using Stage = WarpMmaStage<Config>;
  using ATile = typename Stage::ATile;
  using BTile = typename Stage::BTile;
  using Accumulator = typename Config::Accumulator;

 public:
  static constexpr uint32_t kM = Config::kTileM / Config::kWarpsM;
  static constexpr uint32_t kN = Config::kTileN / Config::kWarpsN;
  static constexpr uint32_t kWeightFragments = kM / Fragments::kM;  // along M, for each weight
  static constexpr uint32_t kFragmentsM = Config::A::kMatrices * kWeightFragments;
  static constexpr uint32_t kFragmentsN = kN / Fragments::kN;
  static_assert(kWeightFragments * Fragments::kM == kM && kFragmentsN * Fragments::kN == kN);
  static_assert(Config::kIntervalK % Fragments::kK == 0 || !Config::kPromotes);
  static_assert(Config::AScales::kGroupSize % Config::kIntervalK == 0 &&
                Config::BScales::kGroupSize % Config::kIntervalK == 0);
  static_assert(!(Instruction::kOpaque && Config::kPromotes), "wmma does not say where a row lies");

  JAX_MMA_DEVICE WarpTile(uint32_t m, uint32_t n) : m_(m), n_(n) {
    // The first slice begins with the MMAs that a previous slice would have put off. Those multiply
    // fragments of zeros, but their metadata must still be a legal pattern.
#pragma unroll
    for (uint32_t fragment_m = 0; fragment_m < kFragmentsM; ++fragment_m) {
      metadata_[fragment_m] = kMetadataFlip;
    }
  }

  // Multiplies stage kStage of an iteration. Between its MMAs it calls `meanwhile` with each
  // OpRange in turn.
  template <uint32_t kStage, class Meanwhile>
  JAX_MMA_DEVICE void multiply(arch::SmemAddress stage, Meanwhile meanwhile) {
    constexpr uint32_t kRanges = Order::op_ranges_before(kStage, Order::kPerStage);
    static_assert(kRanges > 0);
    unrolled<Order::kPerStage>([&](auto in_stage) {
      constexpr uint32_t kInStage = in_stage;
      constexpr uint32_t kNumber = kStage * Order::kPerStage + kInStage;
      constexpr uint32_t kRange = Order::op_ranges_before(kStage, kInStage);
      promote_before<kNumber>();
      load<kNumber>(stage);
      if constexpr (kRange < Order::op_ranges_before(kStage, kInStage + 1)) {
        meanwhile(OpRange<kRange, kRanges>{});
      }
      multiply_slot<kNumber>();
      if constexpr ((kInStage + 1) % kRegionSlots == 0 || kInStage + 1 == Order::kPerStage) {
        arch::interleave_mmas<(kInStage % kRegionSlots + 1) * kSlotMmas>();
      }
    });
  }

  // Issues the MMAs that the last slice has put off.
  JAX_MMA_DEVICE void finish() {
    unrolled<Order::kLate>([&](auto number) {
      promote_before<number>();
      multiply_slot<number>();
    });
    promote_before<Order::kLate>();
  }

  // Stores one fragment of accumulators to smem from `start` on, in the order of Strip.
  template <class Strip>
  JAX_MMA_DEVICE void store(arch::SmemAddress start, uint32_t fragment_m,
                            uint32_t fragment_n) const {
    if constexpr (Instruction::kOpaque) {
      Instruction::template store<Config::kOutputMMajor>(
          start, Strip::kLineBytes / sizeof(Accumulator), main_[fragment_m][fragment_n][0]);
    } else {
      using C = typename Fragments::C;
      start += Strip::offset(C::row(arch::lane_index(), 0), C::column(arch::lane_index(), 0));
#pragma unroll
      for (uint32_t value = 0; value < kValues; ++value) {
        const arch::SmemAddress address =
            start + Strip::offset(C::row(0, value), C::column(0, value));
        if constexpr (Config::kPromotes) {
          arch::store_smem(address, promoted_[fragment_m][fragment_n][value]);
        } else {
          arch::store_smem(address, accumulated(fragment_m, fragment_n, value));
        }
      }
    }
  }

 private:
  using Order = IssueOrder<Config, kFragmentsM, kFragmentsN>;
  static constexpr uint32_t kValues = Fragments::kM * Fragments::kN / arch::kWarpThreads;
  static constexpr uint32_t kAParts = Config::A::kParts;
  static constexpr uint32_t kBParts = Config::B::kParts;
  static constexpr bool kAHasScales = Config::AScales::kGroupSize != 0;
  static constexpr bool kBHasScales = Config::BScales::kGroupSize != 0;
  static constexpr uint32_t kSlotMmas =
      Order::kLeft * Config::kProducts * Fragments::kRepeats * Fragments::kPasses;
  // The compiler interleaves other work with the MMAs of one scheduling region. It does that evenly
  // for about eight MMAs, and with more it loses the order.
  static constexpr uint32_t kRegionSlots = ceil_div(8, kSlotMmas);
  using AFragment = Array<Words<Instruction::kAWords>, Fragments::kRepeats>;
  using BFragment = Array<Words<Instruction::kBWords>, Fragments::kRepeats>;
  using MmaAccumulatorRow = typename Instruction::Accumulator[kFragmentsN][Fragments::kPasses];
  using MmaAccumulators = MmaAccumulatorRow[kFragmentsM];

  // How far a fragment of A begins after the warp's first row, in a stage.
  static JAX_MMA_DEVICE constexpr uint32_t first_row(uint32_t fragment_m) {
    return fragment_m / kWeightFragments * Config::kTileM +
           fragment_m % kWeightFragments * Fragments::kM;
  }

  template <uint32_t kNumber>
  JAX_MMA_DEVICE void load(arch::SmemAddress stage) {
    constexpr FragmentLoads kLoads = Order::loads(kNumber);
    constexpr uint32_t kK = kLoads.k;
    constexpr uint32_t kInterval = kK / Config::kIntervalK;
    constexpr bool kEndsInterval = kLoads.ends_interval;
    unrolled<kLoads.a.end, kLoads.a.begin>([&](auto fragment_m) {
#pragma unroll
      for (uint32_t part = 0; part < kAParts; ++part) {
        load_a(stage, part, fragment_m, kK);
      }
      if constexpr (Instruction::kSparse) load_metadata(stage, fragment_m, kK);
      if constexpr (Config::kMmaScales) {
        a_scales_[fragment_m] =
            load_mma_scale<typename Stage::AScales>(stage, m_, first_row(fragment_m), kInterval);
      } else if constexpr (kAHasScales && kEndsInterval) {
        load_a_factors(stage, kInterval, fragment_m);
      }
    });
    unrolled<kLoads.b.end, kLoads.b.begin>([&](auto fragment_n) {
#pragma unroll
      for (uint32_t part = 0; part < kBParts; ++part) {
        load_b(stage, part, fragment_n, kK);
      }
      if constexpr (Config::kMmaScales) {
        b_scales_[fragment_n] = load_mma_scale<typename Stage::BScales>(
            stage, n_, fragment_n * Fragments::kN, kInterval);
      } else if constexpr (kBHasScales && kEndsInterval) {
        load_b_factors(stage, kInterval, fragment_n);
      }
    });
  }

  JAX_MMA_DEVICE void load_a(arch::SmemAddress stage, uint32_t part, uint32_t fragment_m,
                             uint32_t k) {
    const arch::SmemAddress start = stage + part * ATile::kBytes + ATile::offset({m_, 0});
    const Coord first{first_row(fragment_m), Instruction::kSparse ? k / 2 : k};
    if constexpr (Instruction::kOpaque) {
      Instruction::load_a(a_[part][fragment_m][0], start + ATile::offset(first), ATile::kStride);
    } else {
      a_[part][fragment_m] = ATile::template load<typename Fragments::A, AFragment>(start, first);
    }
  }

  JAX_MMA_DEVICE void load_b(arch::SmemAddress stage, uint32_t part, uint32_t fragment_n,
                             uint32_t k) {
    const arch::SmemAddress start =
        stage + Stage::kBOffset + part * BTile::kBytes + BTile::offset({n_, 0});
    const Coord first{fragment_n * Fragments::kN, k};
    if constexpr (Instruction::kOpaque) {
      Instruction::load_b(b_[part][fragment_n][0], start + BTile::offset(first), BTile::kStride);
    } else {
      b_[part][fragment_n] = BTile::template load<typename Fragments::B, BFragment>(start, first);
    }
  }

  JAX_MMA_DEVICE void load_metadata(arch::SmemAddress stage, uint32_t fragment_m, uint32_t k) {
    using MetadataTile = typename Stage::MetadataTile;
    const arch::SmemAddress start = stage + Stage::kMetadataOffset + MetadataTile::offset({m_, 0});
    const Coord first{first_row(fragment_m), k};
    const uint32_t loaded = MetadataTile::template load<typename Fragments::Index>(start, first);
    metadata_[fragment_m] = loaded ^ Config::Pipeline::kRemainingMetadataFlip;
  }

  // Loads the factors by which one row of fragments is promoted.
  JAX_MMA_DEVICE void load_a_factors(arch::SmemAddress stage, uint32_t interval,
                                     uint32_t fragment_m) {
    using C = typename Fragments::C;
    const arch::SmemAddress own = arch::as_base(stage + 4 * (m_ + C::row(arch::lane_index(), 0)));
#pragma unroll
    for (uint32_t value = 0; value < kValues; ++value) {
      const uint32_t row = first_row(fragment_m) + C::row(0, value);
      a_factors_[fragment_m][value] =
          arch::load_smem<float>(own + Stage::AScales::factor_offset(interval, row));
    }
  }

  JAX_MMA_DEVICE void load_b_factors(arch::SmemAddress stage, uint32_t interval,
                                     uint32_t fragment_n) {
    using C = typename Fragments::C;
    const arch::SmemAddress own =
        arch::as_base(stage + 4 * (n_ + C::column(arch::lane_index(), 0)));
#pragma unroll
    for (uint32_t value = 0; value < kValues; ++value) {
      const uint32_t column = fragment_n * Fragments::kN + C::column(0, value);
      b_factors_[fragment_n][value] =
          arch::load_smem<float>(own + Stage::BScales::factor_offset(interval, column));
    }
  }

  // Loads a fragment's scale operand, for an instruction that applies scales. Lane j * m + r gives
  // that of row r in the instruction's interval j, whichever values the lane itself holds.
  template <class ScaleTile>
  static JAX_MMA_DEVICE uint32_t load_mma_scale(arch::SmemAddress stage, uint32_t warp_row,
                                                uint32_t fragment_row, uint32_t first_interval) {
    static_assert(Fragments::kM == Fragments::kN && Fragments::kRepeats == 1);
    static_assert(Fragments::kK / Config::kIntervalK * Fragments::kM == arch::kWarpThreads);
    const uint32_t lane = arch::lane_index();
    return arch::load_smem<uint32_t>(LinearAddressing::address(
        stage, ScaleTile::offset(lane / Fragments::kM, warp_row + lane % Fragments::kM),
        ScaleTile::factor_offset(first_interval, fragment_row)));
  }

  // The product of parts i and j has order i + j. Each order is 256 times smaller than the last, so
  // orders above 0 have accumulators of their own.
  template <uint32_t kNumber>
  JAX_MMA_DEVICE void multiply_slot() {
    constexpr IssueSlot kSlot = Order::at(kNumber);
    unrolled<kAParts * kBParts>([&](auto parts) {
      constexpr uint32_t kAPart = parts / kBParts, kBPart = parts % kBParts;
      if constexpr (kAPart + kBPart <= Config::kMaxOrder) {
        MmaAccumulators& accumulators = kAPart + kBPart == 0 ? main_ : correction_;
        multiply_row<kSlot.fragment_m, kSlot.fragments_n.begin, kSlot.fragments_n.end>(
            accumulators[kSlot.fragment_m], a_[kAPart][kSlot.fragment_m], b_[kBPart]);
      }
    });
  }

  // Successive instructions go to different accumulators, so that none waits for the last.
  template <uint32_t kFragmentM, uint32_t kBegin, uint32_t kEnd>
  JAX_MMA_DEVICE void multiply_row(MmaAccumulatorRow& accumulators, const AFragment& a,
                                   const BFragment (&b)[kFragmentsN]) const {
    unrolled<Fragments::kRepeats * Fragments::kPasses>([&](auto i) {
      constexpr uint32_t kRepeat = i / Fragments::kPasses, kPass = i % Fragments::kPasses;
      constexpr int32_t kBlock = Fragments::kPasses == 1 ? Instruction::kNoBroadcast : kPass;
#pragma unroll
      for (uint32_t fragment_n = kBegin; fragment_n < kEnd; ++fragment_n) {
        Instruction::template multiply<kRepeat, kBlock>(
            accumulators[fragment_n][kPass], a[kRepeat], b[fragment_n][kRepeat],
            metadata_[kFragmentM], a_scales_[kFragmentM], b_scales_[fragment_n]);
      }
    });
  }

  JAX_MMA_DEVICE auto accumulated(uint32_t fragment_m, uint32_t fragment_n, uint32_t value) const {
    constexpr uint32_t kPassValues = kValues / Fragments::kPasses;
    const auto value_of = [&](const MmaAccumulators& accumulators) {
      using Values = Array<typename Instruction::C, kPassValues>;
      const auto& registers = accumulators[fragment_m][fragment_n][value / kPassValues];
      return arch::bit_cast<Values>(registers)[value % kPassValues];
    };
    auto sum = value_of(main_);
    if constexpr (Config::kMaxOrder > 0) {
      promote(sum, value_of(correction_), 1, /*only_if_finite=*/true);
    }
    return sum;
  }

  // If the slot before this one ended an interval, this promotes its accumulators and clears them.
  template <uint32_t kNumber>
  JAX_MMA_DEVICE void promote_before() {
    constexpr IssueSlot kSlot = Order::before(kNumber);
    if constexpr (kSlot.ends_interval) {
      constexpr uint32_t kFragmentM = kSlot.fragment_m;
#pragma unroll
      for (uint32_t fragment_n = kSlot.fragments_n.begin; fragment_n < kSlot.fragments_n.end;
           ++fragment_n) {
#pragma unroll
        for (uint32_t value = 0; value < kValues; ++value) {
          float factor = kAHasScales ? a_factors_[kFragmentM][value] : 1;
          if constexpr (kBHasScales) factor *= b_factors_[fragment_n][value];
          promote(promoted_[kFragmentM][fragment_n][value],
                  accumulated(kFragmentM, fragment_n, value), factor, /*only_if_finite=*/false);
        }
#pragma unroll
        for (uint32_t pass = 0; pass < Fragments::kPasses; ++pass) {
          correction_[kFragmentM][fragment_n][pass] = typename Instruction::Accumulator{};
          main_[kFragmentM][fragment_n][pass] = typename Instruction::Accumulator{};
        }
      }
    }
  }

  // The compiler drops the members that a Config does not use.
  uint32_t m_, n_;
  AFragment a_[kAParts][kFragmentsM] = {};
  BFragment b_[kBParts][kFragmentsN] = {};
  uint32_t metadata_[kFragmentsM];
  float a_factors_[kFragmentsM][kValues] = {}, b_factors_[kFragmentsN][kValues] = {};
  uint32_t a_scales_[kFragmentsM] = {}, b_scales_[kFragmentsN] = {};  // if the MMAs apply them
  MmaAccumulators main_ = {};                                         // for the products of order 0
  MmaAccumulators correction_ = {};                                   // for the higher orders
  Accumulator promoted_[kFragmentsM][kFragmentsN][kValues] = {};
};

}  // namespace jax_mma
