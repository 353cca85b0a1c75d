// A ring of stages filled by cp.async, for operands that the instruction can use as they are.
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
  using Values = ThreadTiles<decltype(value_vector<typename Operand::Stored, Operand::kLayout>()),
                             Operand::kTileMn, Config::kTileK, Config::kThreads>;

 public:
  static constexpr uint32_t kRemainingMetadataFlip = kMetadataFlip;  // a copy cannot undo it

  // Has `product` multiply each stage, the last first: only that one needs tests at the edge.
  template <class Warp>
  static JAX_MMA_DEVICE void run(const WarpMmaParameters<Config>& parameters,
                                 arch::SmemAddress smem, OutputCoord tile, Range iterations,
                                 Warp& warp) {
    const AsyncPipeline sources(parameters, tile);
    const uint32_t count = iterations.end - iterations.begin;
    // A branch would part the copies from the products, so past the first stage they bring zeros.
    const auto request = [&](arch::SmemAddress stage, uint32_t ahead) {
      const uint32_t iteration = iterations.end - 1 - min(ahead, count - 1);
      sources.template request<false>(stage, iteration, ahead < count);
    };
    sources.template request<true>(smem, iterations.end - 1, true);
#pragma unroll
    for (uint32_t ahead = 1; ahead < Config::kStages - 1; ++ahead) {
      request(smem + ahead * Stage::kBytes, ahead);
    }

    arch::SmemAddress stage = smem, idle = smem + (Config::kStages - 1) * Stage::kBytes;
#pragma unroll 1
    for (uint32_t ahead = Config::kStages - 1; ahead < count + Config::kStages - 1; ++ahead) {
      arch::copy_async_wait<Config::kStages - 2>();
      // Everyone's copies into this stage have landed, and everyone has finished with the last one.
      arch::sync_cta();
      warp.template multiply<0>(stage, [&](auto range) {
        // All at once: the assembler pads each separate run of copies with three dummy loads.
        if constexpr (range.kIsFirst) request(idle, ahead);
      });
      idle = stage;
      stage = stage == smem + (Config::kStages - 1) * Stage::kBytes ? smem : stage + Stage::kBytes;
    }
    arch::copy_async_wait<0>();
    arch::sync_cta();
  }

 private:
  JAX_MMA_DEVICE AsyncPipeline(const WarpMmaParameters<Config>& parameters, OutputCoord tile)
      : a_(parameters.a.values, parameters.a_batch.matrix(tile.batch), tile.m),
        metadata_(parameters.a.metadata, parameters.a_batch.matrix(tile.batch), tile.m),
        b_(parameters.b.values, parameters.b_batch.matrix(tile.batch), tile.n) {}

  template <bool kRagged>
  JAX_MMA_DEVICE void request(arch::SmemAddress stage, uint32_t iteration, bool exists) const {
    const auto copy = [&](auto source, auto tile, uint32_t start, uint32_t k_per_value) {
#pragma unroll
      for (uint32_t thread_tile = 0; thread_tile < source.kThreadTiles; ++thread_tile) {
        if (!source.exists(thread_tile)) continue;
        const auto offset = [&](Coord coord) {
          return tile.offset({coord.mn, coord.k / k_per_value});
        };
        const VectorAddress at = source.address({iteration, 0}, thread_tile, 0);
        arch::copy_async(
            tile.address(stage + start, offset(source.thread_coord()),
                         offset(source.thread_tile_coord(thread_tile))),
            at.base + at.own_offset,
            exists && source.template present<kRagged>({iteration, 0}, thread_tile, 0));
      }
    };
    copy(a_, typename Stage::ATile{}, 0, kSparse ? 2 : 1);
    if constexpr (kSparse)
      copy(metadata_, typename Stage::MetadataTile{}, Stage::kMetadataOffset, 1);
    copy(b_, typename Stage::BTile{}, Stage::kBOffset, 1);
    arch::copy_async_commit();
  }

  Values<A> a_;
  // Unused for a dense weight, whose stage may be shallower than an index word.
  ThreadTiles<MetadataVector<8>, Config::kTileM, round_up(Config::kTileK, kMetadataWordK),
              Config::kThreads>
      metadata_;
  Values<B> b_;
};

}  // namespace jax_mma
