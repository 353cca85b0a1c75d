// Brings an A that wgmma cannot read from smem into registers, converting it on the way.
#pragma once

#include "common/group_scales.cuh"
#include "sm90/operands.cuh"

namespace jax_mma {

template <class Config>
class AConversion {
  using ATile = typename Config::ATile;
  using From = typename Config::AElement;
  using To = typename Config::Instruction::A;
  using Scales = RowScales<typename Config::AScales>;
  using Group = typename Scales::Group;

  static constexpr bool kByQuads = kBitsOf<From> == 4 && kIsHalf<To>;
  static constexpr bool kThroughSubnormals = kByQuads && kIsInteger<From> && !Config::kScalesCodes;

 public:
  // A wgmma takes four registers of A: two rows, in each of two halves of its K.
  using Fragment = uint32_t[Config::kAParts][4];

  // Converted codes are too small by this factor, and so are their sums.
  static JAX_MMA_DEVICE constexpr float shortfall() {
    if constexpr (kThroughSubnormals) return 1 << kSubnormalHeadroom<To>;
    return 1;
  }

  // For the consumer whose rows start at `first_row`.
  JAX_MMA_DEVICE explicit AConversion(uint32_t first_row)
      : first_row_(first_row), reader_(first_row) {}

  // For the wgmma that starts `rows_on` rows further, at stored value `k`. There is a group for
  // each of the thread's rows.
  JAX_MMA_DEVICE void convert(Fragment& fragment, arch::SmemAddress tile, uint32_t rows_on,
                              uint32_t k, const Array<Group, 2>& groups) const {
    if constexpr (kByQuads) {
      convert_quads(fragment[0], tile, rows_on, k, groups);
    } else {
      constexpr uint32_t kHalfK = 128 / kBitsOf<To>;
      convert_pairs(fragment, 0, tile, first_row_ + rows_on, k, groups);
      convert_pairs(fragment, 1, tile, first_row_ + rows_on, k + kHalfK, groups);
    }
    if constexpr (Config::kScalesCodes) {
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i) {
        fragment[0][i] = Scales::scaled({fragment[0][i]}, groups[i % 2].factor);
      }
    }
  }

 private:
  struct Unused {
    JAX_MMA_DEVICE explicit Unused(uint32_t = 0) {}
  };
  using Reader = conditional_t<kByQuads, typename ATile::QuadReader, Unused>;

  JAX_MMA_DEVICE void convert_quads(uint32_t (&registers)[4], arch::SmemAddress tile,
                                    uint32_t rows_on, uint32_t k,
                                    const Array<Group, 2>& groups) const {
    const typename Reader::Codes quads[] = {reader_.read(tile, rows_on, k, 0),
                                            reader_.read(tile, rows_on, k, 1)};
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t k_half = i / 2, row_half = i % 2;
      const auto quad = quads[Reader::kQuadsAreRows ? row_half : k_half];
      const uint32_t pair = Reader::kQuadsAreRows ? k_half : row_half;
      const auto adjustment = groups[row_half].adjustment;
      if constexpr (kThroughSubnormals) {
        registers[i] = widen_through_subnormals<To>(quad, pair, adjustment);
      } else if constexpr (kIsInteger<From>) {
        registers[i] = widen_pair<To>(quad.pair(pair), adjustment);
      } else {
        registers[i] = repack_adjusted<To>(table_.widen(quad, pair), adjustment);
      }
    }
  }

  static JAX_MMA_DEVICE void convert_pairs(Fragment& fragment, uint32_t k_half,
                                           arch::SmemAddress tile, uint32_t first_row, uint32_t k,
                                           const Array<Group, 2>& groups) {
    if constexpr (kBitsOf<To> == 8) {
      const auto first = ATile::template read<4>(tile, first_row, k);
      const auto second = ATile::template read<4>(tile, first_row, k + 2);
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half) {
        fragment[0][2 * k_half + half] =
            widen_quad<To>(first.half[half], second.half[half], groups[half].adjustment);
      }
    } else {
      const auto pairs = ATile::template read<2>(tile, first_row, k);
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half) {
        const auto parts =
            convert_pair<To, Config::kAParts>(pairs.half[half], groups[half].adjustment);
#pragma unroll
        for (uint32_t part = 0; part < Config::kAParts; ++part) {
          fragment[part][2 * k_half + half] = parts[part].halves;
        }
      }
    }
  }

  uint32_t first_row_;
  Reader reader_;
  conditional_t<kByQuads && !kIsInteger<From>, Fp4Table<To>, Unused> table_;
};

}  // namespace jax_mma
