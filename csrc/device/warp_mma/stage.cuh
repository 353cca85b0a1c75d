// What the pipelines and the warps agree on: the kernel's parameters, the layout of a stage in
// smem, and how the filling of one stage is spread over the MMAs of another.
#pragma once

#include "arch/scheduling.cuh"
#include "common/arithmetic.cuh"
#include "common/epilogue.cuh"
#include "common/group_scales.cuh"
#include "common/swizzle.cuh"
#include "common/tile_scheduler.cuh"
#include "warp_mma/thread_tiles.cuh"
#include "warp_mma/words.cuh"

namespace jax_mma {

// How a tile without a swizzle is addressed.
struct LinearAddressing {
  // `own` is the thread's offset, and `common` is a constant that the load or store can add itself.
  static JAX_MMA_DEVICE arch::SmemAddress address(arch::SmemAddress start, uint32_t own,
                                                  uint32_t common) {
    return arch::as_base(start + own) + common;
  }
};

// One operand's tile in smem, and the loads that bring an instruction's fragments from there into
// registers. kTileK counts stored values. A line runs along K, or along M or N if kMnMajor.
//
// Lines are spread over the banks by padding or, if there is none, by a swizzle. Padding keeps
// addresses linear, so that every load is one base register and a constant. A swizzle takes no
// room, and its pattern repeats every 16 lines.
template <class Element, uint32_t kTileMn, uint32_t kTileK, bool kMnMajor, uint32_t kPadding>
struct SmemTile {
  static constexpr uint32_t kBits = kBitsOf<Element>;
  static constexpr uint32_t kLineBytes = (kMnMajor ? kTileMn : kTileK) * kBits / 8 + kPadding;
  static constexpr uint32_t kBytes = (kMnMajor ? kTileK : kTileMn) * kLineBytes;
  static constexpr uint32_t kStride = kLineBytes * 8 / kBits;  // in elements

  // An element's offset in bytes, before any swizzle.
  static JAX_MMA_DEVICE uint32_t offset(Coord coord) {
    return kMnMajor ? coord.k * kLineBytes + coord.mn * kBits / 8
                    : coord.mn * kLineBytes + coord.k * kBits / 8;
  }

  // The address at offset `own + common`, where `own` is the thread's and `common` is a constant.
  static JAX_MMA_DEVICE arch::SmemAddress address(arch::SmemAddress start, uint32_t own,
                                                  uint32_t common) {
    if constexpr (kPadding == 0) {
      const uint32_t in_pattern = common % (16 * kLineBytes);
      return start + swizzle<kLineBytes>(own + in_pattern) + (common - in_pattern);
    } else {
      return LinearAddressing::address(start, own, common);
    }
  }

  // Stores a run of words along a line, from element `own + common` on.
  template <uint32_t kCount>
  static JAX_MMA_DEVICE void store(arch::SmemAddress start, Coord own, Coord common,
                                   Words<kCount> words) {
    scatter_words(words, [&](uint32_t bytes, auto access) {
      arch::store_smem(address(start, offset(own), offset(common) + bytes), access);
    });
  }

  // Loads the fragment whose first element is at `first`. Layout is a lane layout from the catalog.
  template <class Layout, class Registers>
  static JAX_MMA_DEVICE Registers load(arch::SmemAddress start, Coord first) {
    constexpr uint32_t kRuns = Layout::kValues / Layout::kRun;
    constexpr uint32_t kRunWords = Layout::kRun * kBits / 32;
    const uint32_t lane = arch::lane_index();
    const auto run_offset = [](uint32_t thread, uint32_t run) {
      return offset(
          {Layout::row(thread, run * Layout::kRun), Layout::column(thread, run * Layout::kRun)});
    };

    Array<Words<kRunWords>, kRuns> runs;
    if constexpr (target::kLoadsMatrices && kRunWords == 1 && (!kMnMajor || kBits == 16)) {
      // Each register of the warp is a matrix of eight lines by 16 bytes.
      const uint32_t own = run_offset(0, lane / 8 % kRuns) + lane % 8 * kLineBytes;
      arch::load_matrices<kRuns, kMnMajor>(runs[0].values, address(start, own, offset(first)));
    } else {
      static_assert(!kMnMajor || Layout::kRun == 1);
#pragma unroll
      for (uint32_t run = 0; run < kRuns; ++run) {
        runs[run] = gather_words<kRunWords>([&](uint32_t bytes, auto access) {
          const uint32_t common = offset(first) + run_offset(0, run) + bytes;
          return arch::load_smem<decltype(access)>(address(start, run_offset(lane, 0), common));
        });
      }
    }
    return arch::bit_cast<Registers>(runs);
  }
};

// The metadata of a 2:4 operand, in the order of global memory: a line is one word of each row.
template <uint32_t kTileMn, uint32_t kTileK>
struct SmemMetadataTile : LinearAddressing {
  static constexpr uint32_t kLineBytes = kTileMn * sizeof(uint16_t) + 32;
  static constexpr uint32_t kBytes = kTileK / kMetadataWordK * kLineBytes;

  static JAX_MMA_DEVICE uint32_t offset(Coord coord) {
    return coord.k / kMetadataWordK * kLineBytes + coord.mn * 2 + coord.k % kMetadataWordK / 8;
  }

  // Loads the metadata register of the fragment whose first element is at `first`.
  template <class Layout>
  static JAX_MMA_DEVICE uint32_t load(arch::SmemAddress start, Coord first) {
    constexpr uint32_t kRun = min(Layout::kRun, 4);
    const auto run_offset = [](uint32_t thread, uint32_t value) {
      return offset({Layout::row(thread, value), 4 * Layout::column(thread, value)});
    };
    uint32_t metadata = 0;
#pragma unroll
    for (uint32_t value = 0; value < Layout::kValues; value += kRun) {
      const arch::SmemAddress at =
          address(start, run_offset(arch::lane_index(), 0), offset(first) + run_offset(0, value));
      const uint32_t run = kRun == 4 ? arch::load_smem<uint16_t>(at) : arch::load_smem<uint8_t>(at);
      metadata |= run << 4 * value;
    }
    return metadata;
  }
};

// What a stage holds of an operand's scales, from offset kStart on: for each interval and row a
// factor, and the adjustment of the codes, as far as the operand has those. Every thread has a
// place among the rows, so that storing needs no branch.
template <class Config, class Scales, uint32_t kStart>
struct SmemScaleTile {
  using Adjustment = typename RowScales<Scales>::Adjustment;
  // Whether the factors are for the codes as they are converted, and not for the sums.
  static constexpr bool kScalesCodes = Config::kScalesCodes && Scales::kGroupSize != 0;
  static constexpr uint32_t kIntervalK =
      Scales::kGroupSize ? min(Config::kIntervalK, Config::kTileK) : Config::kTileK;
  static constexpr uint32_t kIntervals = Config::kTileK / kIntervalK;
  static constexpr uint32_t kArrayBytes = kIntervals * Config::kThreads * 4;
  static constexpr uint32_t kAdjustmentStart = kStart + (Scales::kGroupSize ? kArrayBytes : 0);
  static constexpr uint32_t kEnd = kAdjustmentStart + (Adjustment::kIsNeeded ? kArrayBytes : 0);

  static JAX_MMA_DEVICE uint32_t offset(uint32_t interval, uint32_t row) {
    return (interval * Config::kThreads + row) * 4;
  }
  static JAX_MMA_DEVICE uint32_t factor_offset(uint32_t interval, uint32_t row) {
    return kStart + offset(interval, row);
  }
  static JAX_MMA_DEVICE uint32_t adjustment_offset(uint32_t interval, uint32_t row) {
    return kAdjustmentStart + offset(interval, row);
  }
};

template <class Config>
struct WarpMmaParameters {
  OperandArrays a, b;
  typename Config::OutputElement* output;
  typename Epilogue<Config>::Arrays terms;
  BatchMap<Config::kBatchAxes> a_batch, b_batch;
  Schedule schedule;
  uint32_t output_matrices;
  ScaleArray a_scales, b_scales, up_scales;
  const uint8_t *up_values, *up_metadata;  // of a gate's up weight, which has A's sizes
  GroupArray groups;

  // The weight that this warp reads.
  JAX_MMA_DEVICE OperandArrays a_of_warp() const {
    OperandArrays arrays = a;
    if constexpr (Config::kGated) {
      const bool is_up = arch::warp_index() >= Config::kWarpsM * Config::kWarpsN / 2;
      arrays.values.data = is_up ? up_values : a.values.data;
      arrays.metadata.data = is_up ? up_metadata : a.metadata.data;
    }
    return arrays;
  }

  JAX_MMA_DEVICE OperandSlice a_slice(Work work) const {
    return {a_batch.matrix(work.tile.batch), work.tile.m, k_of(a, work)};
  }

  JAX_MMA_DEVICE OperandSlice b_slice(Work work) const {
    return {b_batch.matrix(work.tile.batch), work.tile.n, k_of(b, work)};
  }

  // To the pipelines, K ends where the group does. So they read no other group's tokens, and fill
  // both operands' last stages with zeros.
  static JAX_MMA_DEVICE Range k_of(const OperandArrays& operand, Work work) {
    return Config::kRagged == Ragged::kK ? work.tokens : Range{0, operand.values.k};
  }
};

// A stage holds A's parts, its metadata, B's parts, and the scales of both.
template <class Config>
struct WarpMmaStage {
  using ATile = typename Config::A::Tile;
  using BTile = typename Config::B::Tile;
  using MetadataTile = SmemMetadataTile<Config::A::kTileMn, Config::kTileK>;

  // An interval is the stretch of K between two promotions, or that of one scale where the
  // instruction applies those. Either a stage has several, or one has kPerInterval stages.
  static constexpr uint32_t kPerInterval = ceil_div(Config::kIntervalK, Config::kTileK);
  // One iteration of the main loop covers this many stages.
  static constexpr uint32_t kPerIteration = Config::kIterationK / Config::kTileK;
  static constexpr uint32_t kMetadataOffset = Config::A::kParts * ATile::kBytes;
  static constexpr uint32_t kBOffset =
      kMetadataOffset + (Config::Instruction::kSparse ? MetadataTile::kBytes : 0);
  using AScales =
      SmemScaleTile<Config, typename Config::AScales, kBOffset + Config::B::kParts * BTile::kBytes>;
  using BScales = SmemScaleTile<Config, typename Config::BScales, AScales::kEnd>;
  static constexpr uint32_t kBytes = BScales::kEnd;
};

// A staging op is one small piece of the loads, conversions and stores that fill a stage. The ops
// are cut into kRanges ranges, which run in the gaps between MMAs. This is range kNumber.
template <uint32_t kNumber, uint32_t kRanges>
struct OpRange {
  static constexpr bool kIsFirst = kNumber == 0, kEndsFirstThird = kNumber == kRanges / 3;

  // Calls `op(Index<i>{})` for each i in this range of kOps ops.
  template <uint32_t kOps, class Op>
  static JAX_MMA_DEVICE void of(Op op) {
    unrolled<first_op(kNumber + 1, kOps), first_op(kNumber, kOps)>(op);
  }

 private:
  static JAX_MMA_DEVICE constexpr uint32_t first_op(uint32_t range, uint32_t ops) {
    return min((range * ops + kRanges / 2) / kRanges, ops);
  }
};

using AllOps = OpRange<0, 1>;

// Config::CodeTable is this unless the staging ops look codes up in a ScaledFp4Table.
struct NoCodeTable {
  static constexpr uint32_t kFillOps = 0;
};

}  // namespace jax_mma
