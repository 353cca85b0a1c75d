// One stage of the sm_90 kernel: its layout in smem, its loads and its MMAs.
//
// Config chooses among three independent refinements of the plain product:
//   - A passes through registers, to be widened, transposed or split on the way.
//   - The MMAs of each interval start from zero, and their result is then promoted: added to the
//     accumulators by ordinary arithmetic. That restores the bits which fp8 MMAs drop, and applies
//     a group's scales exactly.
//     Codes that have been scaled in registers need no promotion.
//   - Operands are sums of several bf16 parts, which is how f32 reaches the tensor cores.
#pragma once

#include "arch/warpgroup.cuh"
#include "sm90/conversion.cuh"
#include "sm90/operands.cuh"
#include "sm90/scales.cuh"

namespace jax_mma {

struct WeightMaps {
  arch::TensorMap values, metadata;
};

// A stage holds each weight's values, B's parts, each weight's metadata, and the scales.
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

 public:
  using Scales = StageScales<Config>;
  static constexpr uint32_t kScaleOffset = kMetadataOffset + kWeights * kMetadataStride;
  static constexpr uint32_t kSinkOffset = kScaleOffset + Scales::kBytes;
  static constexpr uint32_t kSinkBytes = kSparse && Config::kBatchK ? 4 : 0;
  static constexpr uint32_t kBytes = round_up(kSinkOffset + kSinkBytes, kTileAlignment);
  static constexpr BoxShape kMetadataBox = kSparse ? Metadata::kBox : BoxShape{0, 0};

  // A consumer warpgroup has kSubtiles subtiles of 64 rows. In a gate they alternate between the
  // two weights, and each two of them give one subtile of the output. An interval is a stretch of
  // K that has one scale, and at whose end any promotion happens.
  static constexpr uint32_t kOutputSubtiles = Config::kTileM / Config::kConsumers / kSubtileM;
  static constexpr uint32_t kSubtiles = kWeights * kOutputSubtiles;
  static constexpr uint32_t kSubtileValues = Config::kTileN / 2;
  static constexpr uint32_t kIntervals = Config::kTileK / Config::kIntervalK;
  using Accumulators = typename Config::Accumulator[kSubtiles][kSubtileValues];

  // One for each of the thread's two rows in a subtile.
  using Groups = Array<typename Scales::Group, 2>;

  // How many committed batches of wgmmas may still run when the next stage begins. Nothing promises
  // that a wgmma has read its register operands before it completes. So wgmmas with such operands
  // are drained at the end of a stage, while the other consumer keeps the tensor cores busy.
  static constexpr uint32_t kCommitsInFlight =
      kSparse || Config::kAInRegisters || Config::kPromotes ? 0 : 1;

  static JAX_MMA_DEVICE uint32_t loaded_bytes(uint32_t b_lines) {
    constexpr uint32_t kBLineBytes = Config::kBParts * BTile::kBytes / BTile::kBox.lines;
    return kWeights * (ATile::kBytes + kMetadataBytes) + b_lines * kBLineBytes;
  }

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

  // The stages as seen by the consumer whose rows start at `first_row`.
  JAX_MMA_DEVICE explicit Sm90Stage(uint32_t first_row)
      : first_row_(first_row), own_scales_(Scales::own_offset(first_row)), conversion_(first_row) {}

  JAX_MMA_DEVICE Sm90Stage at(arch::SmemAddress stage) const {
    Sm90Stage located = *this;
    located.stage_ = stage;
    return located;
  }

  // Adds the stage's product to `accumulators`, and leaves kCommitsInFlight batches running.
  // `row_groups` serve an A without group scales.
  JAX_MMA_DEVICE void multiply(Accumulators& accumulators,
                               const Groups (&row_groups)[kSubtiles]) const {
    if constexpr (Config::kBatchK != 0) {
      multiply_while_converting(accumulators, row_groups);
    } else {
      unrolled<kIntervals>([&](auto interval) {
        if constexpr (Config::kPromotes) {
          multiply_and_promote<interval * Config::kIntervalK>(accumulators, row_groups);
        } else {
          multiply_in_place<interval * Config::kIntervalK>(accumulators);
        }
      });
    }
    // One lane releases the stage, so the others must have read their scales by then.
    if constexpr (Scales::kOfA) arch::sync_warp();
  }

  // Call this when the last stage's wgmmas are complete.
  static JAX_MMA_DEVICE void finish(Accumulators& accumulators) {
    fence_operands(accumulators);
    if constexpr (Conversion::shortfall() != 1) {
#pragma unroll
      for (uint32_t i = 0; i < kSubtiles * kSubtileValues; ++i) {
        accumulators[i / kSubtileValues][i % kSubtileValues] *= Conversion::shortfall();
      }
    }
  }

 private:
  template <class Value, uint32_t kCount>
  static JAX_MMA_DEVICE void fence_operands(Value (&values)[kCount]) {
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) fence_operands(values[i]);
  }

  using Conversion = AConversion<Config>;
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
  static_assert(Config::kPromotes || ((kGroupSize == 0 || Config::kScalesCodes) && kMaxOrder == 0));
  static_assert(BTile::kBytes % kTileAlignment == 0);

  // What one subtile of A needs in registers for kMmas wgmmas. The compiler drops what is unused.
  template <uint32_t kMmas>
  struct ARegisters {
    uint32_t metadata[ceil_div(kMmas * Instruction::kK, Metadata::kRegisterK)];
    typename Conversion::Fragment fragments[kMmas];
  };

  template <class Value>
  static JAX_MMA_DEVICE void fence_operands(Value& value) {
    arch::fence_operand(value);
  }

  // For an A that wgmma reads from smem.
  template <uint32_t kK>
  JAX_MMA_DEVICE void multiply_in_place(Accumulators& accumulators) const {
    ARegisters<kIntervalMmas> a[kSubtiles];
#pragma unroll
    for (uint32_t subtile = 0; subtile < kSubtiles; ++subtile)
      fetch_metadata(a[subtile], subtile, kK);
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

  // The wgmmas go out in batches, and each batch's A is converted while the one before it runs.
  // Subtiles take turns, a whole interval at a time if that is promoted.
  JAX_MMA_DEVICE void multiply_while_converting(Accumulators& accumulators,
                                                const Groups (&row_groups)[kSubtiles]) const {
    constexpr uint32_t kMmas = Config::kBatchK / Instruction::kK;
    constexpr uint32_t kTurnK = Config::kPromotes ? Config::kIntervalK : Config::kTileK;
    constexpr uint32_t kTurnBatches = kTurnK / Config::kBatchK;
    constexpr uint32_t kTurns = Config::kTileK / kTurnK * kSubtiles;
    constexpr uint32_t kBatches = kTurns * kTurnBatches;
    ARegisters<kMmas> sets[2];
    MmaAccumulator partial;
    Groups groups, promoted_groups;
    const auto promote_turn = [&](uint32_t turn) {
      fence_operands(partial);
      add_partial(accumulators[turn % kSubtiles], partial, promoted_groups, turn / kSubtiles,
                  false);
    };

    if constexpr (!Config::kPromotes) fence_operands(accumulators);
    unrolled<kBatches>([&](auto batch) {
      constexpr uint32_t kBatch = batch, kTurn = kBatch / kTurnBatches,
                         kSubtile = kTurn % kSubtiles;
      constexpr uint32_t kK = kTurn / kSubtiles * kTurnK + kBatch % kTurnBatches * Config::kBatchK;
      constexpr bool kStartsSum = Config::kPromotes && kBatch % kTurnBatches == 0;
      ARegisters<kMmas>& a = sets[kBatch % 2];
      fetch(a, groups, kSubtile, kK, row_groups);
      if constexpr (kStartsSum && kBatch > 0) {
        arch::wgmma_wait<0>();
        retire(sets[(kBatch + 1) % 2]);
        promote_turn(kTurn - 1);
      }
      promoted_groups = groups;
      arch::wgmma_fence();
      unrolled<kMmas>([&](auto mma) {
        constexpr uint32_t kMma = mma;
        if constexpr (Config::kPromotes) {
          issue<kK, kMma, !kStartsSum || kMma != 0>(partial, a, kSubtile, 0, 0);
        } else {
          issue<kK, kMma, true>(accumulators[kSubtile], a, kSubtile, 0, 0);
        }
      });
      arch::wgmma_commit();
      // This frees the other set of registers for the next batch, or ends the stage.
      constexpr bool kIsLast = kBatch + 1 == kBatches, kFollows = !kStartsSum && kBatch > 0;
      if constexpr (kIsLast || kFollows) arch::wgmma_wait<kIsLast ? 0 : 1>();
      if constexpr (kFollows) retire(sets[(kBatch + 1) % 2]);
    });
    if constexpr (Config::kPromotes) promote_turn(kTurns - 1);
  }

  // Call this when the wgmmas that read `a` are complete. The assembler keeps their fragments until
  // then by itself, but not their metadata.
  template <uint32_t kMmas>
  JAX_MMA_DEVICE void retire(const ARegisters<kMmas>& a) const {
    if constexpr (kSparse) {
#pragma unroll
      for (const uint32_t metadata : a.metadata)
        arch::keep_register(metadata, stage_ + kSinkOffset);
    }
  }

  // Subtiles take turns, so that the spare registers of one serve them all.
  template <uint32_t kK>
  JAX_MMA_DEVICE void multiply_and_promote(Accumulators& accumulators,
                                           const Groups (&row_groups)[kSubtiles]) const {
    constexpr uint32_t kInterval = kK / Config::kIntervalK;
#pragma unroll
    for (uint32_t subtile = 0; subtile < kSubtiles; ++subtile) {
      ARegisters<kIntervalMmas> a;
      Groups groups;
      fetch(a, groups, subtile, kK, row_groups);
      MmaAccumulator partial;
      if constexpr (kMaxOrder > 0) {
        multiply_orders<kK, 1, kMaxOrder>(partial, a, subtile);
        add_partial(accumulators[subtile], partial, groups, kInterval, /*only_if_finite=*/true);
      }
      multiply_orders<kK, 0, 0>(partial, a, subtile);
      add_partial(accumulators[subtile], partial, groups, kInterval, /*only_if_finite=*/false);
    }
  }

  JAX_MMA_DEVICE void add_partial(typename Config::Accumulator (&accumulator)[kSubtileValues],
                                  const MmaAccumulator& partial, const Groups& groups,
                                  uint32_t interval, bool only_if_finite) const {
#pragma unroll
    for (uint32_t i = 0; i < kSubtileValues; ++i) {
      float scale = groups[accumulator_half(i)].factor;
      if constexpr (Scales::kOfB) scale *= Scales::of_column(stage_ + kScaleOffset, interval, i);
      // Like an infinite operand, an infinite scale must act on order 0 alone.
      if (kGroupSize && only_if_finite && !is_finite(scale)) scale = 0;
      promote(accumulator[i], partial[i], scale, only_if_finite);
    }
  }

  // Sets `partial` to the sum of an interval's products of orders kLowest to kHighest. The highest
  // order comes first, so that its small terms add up before larger ones could swamp them.
  template <uint32_t kK, uint32_t kLowest, uint32_t kHighest>
  JAX_MMA_DEVICE void multiply_orders(MmaAccumulator& partial, const ARegisters<kIntervalMmas>& a,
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

  // Issues wgmma number kMma of those that `a` serves, which start at kFirstK.
  template <uint32_t kFirstK, uint32_t kMma, bool kAccumulate, uint32_t kMmas>
  JAX_MMA_DEVICE void issue(MmaAccumulator& accumulator, const ARegisters<kMmas>& a,
                            uint32_t subtile, uint32_t a_part, uint32_t b_part) const {
    constexpr uint32_t kK = kFirstK + kMma * Instruction::kK;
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
      multiply(a.fragments[kMma][a_part]);
    } else {
      multiply(ATile::descriptor(stage_ + ATile::offset(first_row_, 0))
                   .advanced(subtile % kWeights * kAStride +
                             ATile::offset(subtile / kWeights * kSubtileM, kK / kKPerValue)));
    }
  }

  // Fills `a` for the wgmmas from `first_k` on, and sets `groups` wherever an interval begins.
  template <uint32_t kMmas>
  JAX_MMA_DEVICE void fetch(ARegisters<kMmas>& a, Groups& groups, uint32_t subtile,
                            uint32_t first_k, const Groups (&row_groups)[kSubtiles]) const {
    const uint32_t weight = subtile % kWeights, rows_on = subtile / kWeights * kSubtileM;
#pragma unroll
    for (uint32_t mma = 0; mma < kMmas; ++mma) {
      const uint32_t k = first_k + mma * Instruction::kK;
      if constexpr (!Scales::kOfA) {
        groups = row_groups[subtile];
      } else if (k % Config::kIntervalK == 0) {
        groups = Scales::of_rows(stage_ + kScaleOffset + own_scales_, k / Config::kIntervalK,
                                 weight, rows_on);
      }
      if constexpr (Config::kAInRegisters) {
        conversion_.convert(a.fragments[mma], stage_ + weight * kAStride, rows_on, k / kKPerValue,
                            groups);
      }
    }
    if constexpr (Config::kAInRegisters) fence_operands(a.fragments);
    fetch_metadata(a, subtile, first_k);
  }

  template <uint32_t kMmas>
  JAX_MMA_DEVICE void fetch_metadata(ARegisters<kMmas>& a, uint32_t subtile,
                                     uint32_t first_k) const {
    if constexpr (kSparse) {
      const arch::SmemAddress tile =
          stage_ + kMetadataOffset + subtile % kWeights * kMetadataStride;
#pragma unroll
      for (uint32_t k = 0; k < kMmas * Instruction::kK; k += Metadata::kRegisterK) {
        a.metadata[k / Metadata::kRegisterK] = Metadata::template read<Instruction::kK>(
            tile, first_row_ + subtile / kWeights * kSubtileM, first_k + k);
      }
      fence_operands(a.metadata);
    }
  }

  arch::SmemAddress stage_ = 0;
  uint32_t first_row_, own_scales_;
  Conversion conversion_;
};

}  // namespace jax_mma
