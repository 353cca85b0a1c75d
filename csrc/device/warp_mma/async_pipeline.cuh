// A circular queue of stages filled by cp.async, for operands that the instruction can use as they
// are stored.
#pragma once

#include "arch/async_copy.cuh"
#include "warp_mma/stage.cuh"

namespace jax_mma {

template <class Config>
class AsyncPipeline {
  using Stage = WarpMmaStage<Config>;
  using A = typename Config::A;
  using B = typename Config::B;
  static constexpr bool kSparse = Config::Instruction::kSparse;

  template <class Operand>
  using Values =
      ThreadTiles<decltype(value_vector<typename Operand::Stored, Operand::kLayout>()),
                  Operand::kTileMn, Config::kTileK, Config::kThreads, Operand::kMatrices>;

 public:
  // A copy cannot undo the XOR with which metadata is stored, so the warps must.
  static constexpr uint32_t kRemainingMetadataFlip = kMetadataFlip;

  // Has `warp` multiply each stage. It starts with the last along K, because only that one needs
  // bounds checks, and the main loop then has none.
  template <class Warp>
  static JAX_MMA_DEVICE void run(const WarpMmaParameters<Config>& parameters,
                                 arch::SmemAddress smem, Work work, Range iterations, Warp& warp) {
    const AsyncPipeline sources(parameters, parameters.a_of_warp(), work);
    const uint32_t count = iterations.end - iterations.begin;
    // A branch would keep the compiler from interleaving the copies with the MMAs. So requests that
    // run past the start of the range are still made, and bring zeros.
    const auto request = [&](arch::SmemAddress stage, uint32_t ahead) {
      const uint32_t iteration = iterations.end - 1 - min(ahead, count - 1);
      sources.template request</*kChecksBounds=*/false>(stage, iteration, ahead < count);
    };
    sources.template request</*kChecksBounds=*/true>(smem, iterations.end - 1, true);
#pragma unroll
    for (uint32_t ahead = 1; ahead < Config::kStages - 1; ++ahead) {
      request(smem + ahead * Stage::kBytes, ahead);
    }

    const arch::SmemAddress last_stage = smem + (Config::kStages - 1) * Stage::kBytes;
    arch::SmemAddress stage = smem, idle = last_stage;
#pragma unroll 1
    for (uint32_t ahead = Config::kStages - 1; ahead < count + Config::kStages - 1; ++ahead) {
      arch::copy_async_wait<Config::kStages - 2>();
      // After this, every thread's copies into `stage` have landed, and no warp still reads `idle`.
      arch::sync_cta();
      warp.template multiply<0>(stage, [&](auto range) {
        // All copies go together, because the assembler pads each separate run of them with three
        // dummy loads.
        if constexpr (range.kIsFirst) request(idle, ahead);
      });
      idle = stage;
      stage = stage == last_stage ? smem : stage + Stage::kBytes;
    }
    arch::copy_async_wait<0>();
    arch::sync_cta();
  }

 private:
  JAX_MMA_DEVICE AsyncPipeline(const WarpMmaParameters<Config>& parameters, const OperandArrays& a,
                               Work work)
      : a_(a.values, parameters.a_slice(work)),
        metadata_(a.metadata, parameters.a_slice(work)),
        b_(parameters.b.values, parameters.b_slice(work)) {}

  template <bool kChecksBounds>
  JAX_MMA_DEVICE void request(arch::SmemAddress stage, uint32_t iteration, bool exists) const {
    const auto copy = [&](auto source, auto tile, uint32_t start, uint32_t k_per_value) {
#pragma unroll
      for (uint32_t thread_tile = 0; thread_tile < source.kThreadTiles; ++thread_tile) {
        if (!source.exists(thread_tile)) continue;
        const auto offset = [&](Coord coord) {
          return tile.offset({coord.mn, coord.k / k_per_value});
        };
        const VectorAddress at = source.address({iteration, 0}, thread_tile, 0);
        const arch::SmemAddress destination =
            tile.address(stage + start, offset(source.thread_coord()),
                         offset(source.thread_tile_coord(thread_tile)));
        const bool present =
            exists && source.template present<kChecksBounds>({iteration, 0}, thread_tile, 0);
        arch::copy_async(destination, at.base + at.own_offset, present);
      }
    };
    copy(a_, typename Stage::ATile{}, 0, kSparse ? 2 : 1);
    if constexpr (kSparse)
      copy(metadata_, typename Stage::MetadataTile{}, Stage::kMetadataOffset, 1);
    copy(b_, typename Stage::BTile{}, Stage::kBOffset, 1);
    arch::copy_async_commit();
  }

  Values<A> a_;
  // This is unused for a dense A, whose stage may cover less of K than a metadata word does.
  ThreadTiles<MetadataVector<8>, A::kTileMn, round_up(Config::kTileK, kMetadataWordK),
              Config::kThreads, A::kMatrices>
      metadata_;
  Values<B> b_;
};

}  // namespace jax_mma
