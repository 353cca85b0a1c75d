// One stage of the sm_90 kernel: its layout in smem, its loads and its MMAs.
//
// Config chooses among three independent refinements of the plain product:
//   - A passes through registers, to be widened, transposed or split on the way.
//   - The MMAs of each interval start from zero, and their result is then promoted: added to the
//     accumulators by ordinary arithmetic. That restores the bits which fp8 MMAs drop, and applies
//     a group's scales exactly.
//   - Operands are sums of several bf16 parts, which is how f32 reaches the tensor cores.
#pragma once

#include "arch/warpgroup.cuh"
#include "common/group_scales.cuh"
#include "sm90/operands.cuh"

namespace jax_mma {

struct WeightMaps {
  arch::TensorMap values, metadata;
};

// A stage holds each weight's values, B's parts, each weight's metadata, and B's scales.
template <class Config>
class Sm90Stage {
  using Instruction = typename Config::Instruction;
  using ATile = typename Config::ATile;
  using BTile = typename Config::BTile;
  using Metadata = MetadataTile<Config::kTileM, Config::kTileK>;

  static constexpr bool kSparse = Instruction::kSparse;
  // Each stored value of a 2:4 A stands for two elements along K.
  static constexpr uint32_t kKPerValue = kSparse ? 2 : 1;

  static constexpr uint32_t kWeights = Config::kWeights;
  static constexpr uint32_t kTmaAlignment = 128;

  static constexpr uint32_t kAStride = round_up(ATile::kBytes, kTileAlignment);
  static constexpr uint32_t kBOffset = kWeights * kAStride;
  static constexpr uint32_t kMetadataOffset = kBOffset + Config::kBParts * BTile::kBytes;
  static constexpr uint32_t kMetadataBytes = kSparse ? Metadata::kBytes : 0;
  static constexpr uint32_t kMetadataStride = round_up(kMetadataBytes, kTmaAlignment);
  static constexpr uint32_t kBScaleOffset = kMetadataOffset + kWeights * kMetadataStride;
  // Every lane of the warp that stores B's scales has a place for them.
  static constexpr uint32_t kBScaleColumns = round_up(Config::kTileN, arch::kWarpThreads);

 public:
  static constexpr bool kBHasScales = Config::BScales::kGroupSize != 0;
  static constexpr uint32_t kLoadedBytes =
      kWeights * (ATile::kBytes + kMetadataBytes) + Config::kBParts * BTile::kBytes;
  static constexpr BoxShape kMetadataBox = kSparse ? Metadata::kBox : BoxShape{0, 0};

  // A consumer warpgroup has kSubtiles subtiles of 64 rows. In a gate they alternate between the
  // two weights, and each two of them give one subtile of the output. An interval is the stretch of
  // K whose MMAs it issues between two waits.
  static constexpr uint32_t kOutputSubtiles = Config::kTileM / Config::kConsumers / kSubtileM;
  static constexpr uint32_t kSubtiles = kWeights * kOutputSubtiles;
  static constexpr uint32_t kSubtileValues = Config::kTileN / 2;
  static constexpr uint32_t kIntervals = Config::kTileK / Config::kIntervalK;
  using Accumulators = typename Config::Accumulator[kSubtiles][kSubtileValues];

  static constexpr uint32_t kBScaleBytes = kBHasScales ? kIntervals * kBScaleColumns * 4 : 0;
  static constexpr uint32_t kBytes = round_up(kBScaleOffset + kBScaleBytes, kTileAlignment);

  static JAX_MMA_DEVICE uint32_t b_scale_offset(uint32_t interval, uint32_t column) {
    return kBScaleOffset + (interval * kBScaleColumns + column) * 4;
  }

  // How many committed batches of wgmmas may still run when the next stage begins. Nothing promises
  // that a wgmma has read its register operands before it completes, and the assembler reuses the
  // metadata register freely. So wgmmas with such operands are drained before registers are loaded
  // again, while the other consumer keeps the tensor cores busy.
  static constexpr uint32_t kCommitsInFlight =
      kSparse || Config::kAInRegisters || Config::kPromotes ? 0 : 1;

  static JAX_MMA_DEVICE void load_a(arch::SmemAddress stage, const WeightMaps (&maps)[kWeights],
                                    const TileSource& source, TileOrigin origin,
                                    arch::SmemAddress barrier) {
#pragma unroll
    for (uint32_t weight = 0; weight < kWeights; ++weight) {
      ATile::load(stage + weight * kAStride, maps[weight].values, source,
                  {origin.matrix, origin.mn, origin.k / kKPerValue}, barrier);
      if constexpr (kSparse) {
        Metadata::load(stage + kMetadataOffset + weight * kMetadataStride, maps[weight].metadata,
                       source.policy, origin, barrier);
      }
    }
  }

  static JAX_MMA_DEVICE void load_b(arch::SmemAddress stage, const arch::TensorMap& map,
                                    const TileSource& source, TileOrigin origin,
                                    arch::SmemAddress barrier) {
#pragma unroll
    for (uint32_t part = 0; part < Config::kBParts; ++part) {
      const uint32_t matrix = origin.matrix * Config::kBParts + part;
      BTile::load(stage + kBOffset + part * BTile::kBytes, map, source,
                  {matrix, origin.mn, origin.k}, barrier);
    }
  }

  // The first kThreads threads clear both operands, which are MN-major, from `k` on.
  template <uint32_t kThreads>
  static JAX_MMA_DEVICE void clear_from(arch::SmemAddress stage, uint32_t k) {
    static_assert(kWeights == 1);
    ATile::template clear_from<kThreads>(stage, k);
#pragma unroll
    for (uint32_t part = 0; part < Config::kBParts; ++part) {
      BTile::template clear_from<kThreads>(stage + kBOffset + part * BTile::kBytes, k);
    }
  }

  // The stage as seen by the consumer whose rows start at `first_row`.
  JAX_MMA_DEVICE Sm90Stage(arch::SmemAddress stage, uint32_t first_row)
      : stage_(stage), first_row_(first_row) {}

  // Adds the stage's product to `accumulators`, and leaves kCommitsInFlight batches running.
  // `group_of(interval, subtile, half)` gives the RowScales::Group of one of the thread's rows.
  template <class GroupOf>
  JAX_MMA_DEVICE void multiply(Accumulators& accumulators, GroupOf group_of) const {
    unrolled<kIntervals>([&](auto interval) {
      constexpr uint32_t kInterval = interval;
      Groups groups[kSubtiles];
#pragma unroll
      for (uint32_t subtile = 0; subtile < kSubtiles; ++subtile) {
        groups[subtile] = {group_of(kInterval, subtile, 0), group_of(kInterval, subtile, 1)};
      }
      if constexpr (Config::kPromotes) {
        multiply_and_promote<kInterval * Config::kIntervalK>(accumulators, groups);
      } else {
        multiply_in_place<kInterval * Config::kIntervalK>(accumulators, groups);
      }
    });
    // One lane releases the stage, so the others must have read their scales by then.
    if constexpr (kBHasScales) arch::sync_warp();
  }

  template <class Value, uint32_t kCount>
  static JAX_MMA_DEVICE void fence_operands(Value (&values)[kCount]) {
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) fence_operands(values[i]);
  }

 private:
  // One for each of the thread's two rows in a subtile.
  using Groups = Array<typename RowScales<typename Config::AScales>::Group, 2>;
  static constexpr uint32_t kGroupSize = Config::AScales::kGroupSize;
  using MmaAccumulator = typename Instruction::Accumulator[kSubtileValues];
  static constexpr uint32_t kIntervalMmas = Config::kIntervalK / Instruction::kK;
  // The product of parts i and j has order i + j. Each order is 256 times smaller than the last.
  static constexpr uint32_t kMaxOrder = Config::kMaxOrder;

  static_assert(Config::kTileM == Config::kConsumers * kOutputSubtiles * kSubtileM);
  static_assert(Instruction::kM == kSubtileM && Instruction::kN == Config::kTileN);
  static_assert(Config::kTileK == kIntervals * kIntervalMmas * Instruction::kK);
  static_assert(kGroupSize % Config::kIntervalK == 0);
  static_assert(Config::BScales::kGroupSize % Config::kIntervalK == 0);
  static_assert(Config::kPromotes || (kGroupSize == 0 && kMaxOrder == 0));
  static_assert(BTile::kBytes % kTileAlignment == 0);

  // What one subtile of A needs in registers for an interval. The compiler drops what is unused.
  struct ARegisters {
    uint32_t metadata[ceil_div(Config::kIntervalK, Metadata::kRegisterK)];
    uint32_t fragments[Config::kAParts][kIntervalMmas][4];
  };

  template <class Value>
  static JAX_MMA_DEVICE void fence_operands(Value& value) {
    arch::fence_operand(value);
  }

  template <uint32_t kK>
  JAX_MMA_DEVICE void multiply_in_place(Accumulators& accumulators,
                                        const Groups (&groups)[kSubtiles]) const {
    ARegisters a[kSubtiles];
#pragma unroll
    for (uint32_t subtile = 0; subtile < kSubtiles; ++subtile) {
      fetch(a[subtile], subtile, kK, groups[subtile]);
    }
    fence_operands(accumulators);
    arch::wgmma_fence();
    unrolled<kIntervalMmas>([&](auto mma) {
#pragma unroll
      for (uint32_t subtile = 0; subtile < kSubtiles; ++subtile) {
        issue<kK, mma, true>(accumulators[subtile], a[subtile], subtile, 0, 0);
      }
    });
    arch::wgmma_commit();
    arch::wgmma_wait<kCommitsInFlight>();
  }

  // Subtiles take turns, so that the spare registers of one serve them all.
  template <uint32_t kK>
  JAX_MMA_DEVICE void multiply_and_promote(Accumulators& accumulators,
                                           const Groups (&groups)[kSubtiles]) const {
#pragma unroll
    for (uint32_t subtile = 0; subtile < kSubtiles; ++subtile) {
      ARegisters a;
      fetch(a, subtile, kK, groups[subtile]);
      MmaAccumulator partial;
      const auto add_partial = [&](bool only_if_finite) {
#pragma unroll
        for (uint32_t i = 0; i < kSubtileValues; ++i) {
          float scale = groups[subtile][accumulator_half(i)].factor;
          if constexpr (kBHasScales) scale *= b_scale(kK / Config::kIntervalK, i);
          // Like an infinite operand, an infinite scale must act on order 0 alone.
          if (kGroupSize && only_if_finite && !is_finite(scale)) scale = 0;
          promote(accumulators[subtile][i], partial[i], scale, only_if_finite);
        }
      };
      if constexpr (kMaxOrder > 0) {
        multiply_orders<kK, 1, kMaxOrder>(partial, a, subtile);
        add_partial(/*only_if_finite=*/true);
      }
      multiply_orders<kK, 0, 0>(partial, a, subtile);
      add_partial(/*only_if_finite=*/false);
    }
  }

  // The scale of an accumulator's column. Neighbouring columns share one load.
  JAX_MMA_DEVICE float b_scale(uint32_t interval, uint32_t value) const {
    const uint32_t offset = b_scale_offset(interval, accumulator_column(value / 2 * 2));
    return arch::bit_cast<Array<float, 2>>(arch::load_smem<uint64_t>(stage_ + offset))[value % 2];
  }

  // Sets `partial` to the sum of an interval's products of orders kLowest to kHighest. The highest
  // order comes first, so that its small terms add up before larger ones could swamp them.
  template <uint32_t kK, uint32_t kLowest, uint32_t kHighest>
  JAX_MMA_DEVICE void multiply_orders(MmaAccumulator& partial, const ARegisters& a,
                                      uint32_t subtile) const {
    arch::wgmma_fence();
    unrolled<kHighest - kLowest + 1>([&](auto below_highest) {
      constexpr uint32_t kOrder = kHighest - below_highest;
      constexpr uint32_t kFirstAPart = kOrder - min(kOrder, Config::kBParts - 1);
      constexpr uint32_t kLastAPart = min(kOrder, Config::kAParts - 1);
      unrolled<(kLastAPart - kFirstAPart + 1) * kIntervalMmas>([&](auto number) {
        constexpr uint32_t kNumber = number;
        constexpr uint32_t kAPart = kFirstAPart + kNumber / kIntervalMmas;
        constexpr uint32_t kMma = kNumber % kIntervalMmas;
        constexpr bool kAccumulate = kOrder != kHighest || kNumber != 0;
        issue<kK, kMma, kAccumulate>(partial, a, subtile, kAPart, kOrder - kAPart);
      });
    });
    arch::wgmma_commit();
    arch::wgmma_wait<0>();
    fence_operands(partial);
  }

  // Issues wgmma number kMma of the interval that starts at kIntervalStart.
  template <uint32_t kIntervalStart, uint32_t kMma, bool kAccumulate>
  JAX_MMA_DEVICE void issue(MmaAccumulator& accumulator, const ARegisters& a, uint32_t subtile,
                            uint32_t a_part, uint32_t b_part) const {
    constexpr uint32_t kK = kIntervalStart + kMma * Instruction::kK;
    const uint64_t b = BTile::descriptor(stage_ + kBOffset)
                           .advanced(b_part * BTile::kBytes + BTile::offset(0, kK));
    const auto multiply = [&](const auto& a_operand) {
      if constexpr (kSparse) {
        // One metadata register serves successive wgmmas. The selector says which lanes to read.
        constexpr uint32_t kSelector = kK % Metadata::kRegisterK / Instruction::kK;
        Instruction::template multiply<kAccumulate, kSelector>(
            accumulator, a_operand, b, a.metadata[kMma * Instruction::kK / Metadata::kRegisterK]);
      } else {
        Instruction::template multiply<kAccumulate>(accumulator, a_operand, b);
      }
    };
    if constexpr (Config::kAInRegisters) {
      multiply(a.fragments[a_part][kMma]);
    } else {
      multiply(ATile::descriptor(stage_ + ATile::offset(first_row_, 0))
                   .advanced(subtile % kWeights * kAStride +
                             ATile::offset(subtile / kWeights * kSubtileM, kK / kKPerValue)));
    }
  }

  JAX_MMA_DEVICE void fetch(ARegisters& a, uint32_t subtile, uint32_t k,
                            const Groups& groups) const {
    const uint32_t weight = subtile % kWeights, row = first_row_ + subtile / kWeights * kSubtileM;
    if constexpr (Config::kAInRegisters) {
      // A wgmma takes four registers of A: two rows, in each of two halves of its K.
      constexpr uint32_t kHalfK = Instruction::kK / kKPerValue / 2;
#pragma unroll
      for (uint32_t i = 0; i < 2 * kIntervalMmas; ++i) {
        const uint32_t mma = i / 2, k_half = i % 2;
        uint32_t converted[Config::kAParts][2];
        convert(converted, stage_ + weight * kAStride, row, k / kKPerValue + i * kHalfK, groups);
#pragma unroll
        for (uint32_t j = 0; j < 2 * Config::kAParts; ++j) {
          const uint32_t part = j / 2, row_half = j % 2;
          a.fragments[part][mma][2 * k_half + row_half] = converted[part][row_half];
        }
      }
      fence_operands(a.fragments);
    }
    if constexpr (kSparse) {
#pragma unroll
      for (uint32_t i = 0; i < Config::kIntervalK; i += Metadata::kRegisterK) {
        a.metadata[i / Metadata::kRegisterK] = Metadata::template read<Instruction::kK>(
            stage_ + kMetadataOffset + weight * kMetadataStride, row, k + i);
      }
      fence_operands(a.metadata);
    }
  }

  // Reads and converts one register for each of the thread's two rows, in each part of A.
  static JAX_MMA_DEVICE void convert(uint32_t (&registers)[Config::kAParts][2],
                                     arch::SmemAddress tile, uint32_t row, uint32_t k,
                                     const Groups& groups) {
    using Element = typename Instruction::A;
    if constexpr (kBitsOf<Element> == 8) {
      const auto first = ATile::template read<4>(tile, row, k);
      const auto second = ATile::template read<4>(tile, row, k + 2);
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half) {
        registers[0][half] =
            widen_quad<Element>(first.half[half], second.half[half], groups[half].adjustment);
      }
    } else {
      const auto pairs = ATile::template read<2>(tile, row, k);
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half) {
        const auto parts =
            convert_pair<Element, Config::kAParts>(pairs.half[half], groups[half].adjustment);
#pragma unroll
        for (uint32_t part = 0; part < Config::kAParts; ++part) {
          registers[part][half] = parts[part].halves;
        }
      }
    }
  }

  arch::SmemAddress stage_;
  uint32_t first_row_;
};

}  // namespace jax_mma
