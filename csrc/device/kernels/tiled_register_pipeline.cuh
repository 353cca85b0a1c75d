// Two stages filled through registers, for AMD, older NVIDIA, and operands that need converting.
//
// While the warps multiply one stage, they store the next from registers, and then request the one
// after that. So a load from global memory has a whole step to arrive, and a step has one barrier.
#pragma once

#include "kernels/tiled_stage.cuh"
#include "tile/staging.cuh"

namespace jax_mma {

template <class Config>
class RegisterPipeline {
  using Stage = TiledStage<Config>;
  using Scale = typename Config::ScaleElement;
  static_assert(Config::kStages == 2);
  static_assert(Config::kGroupDepth == 0 || Config::kRows <= Config::kThreads);

 public:
  static constexpr uint32_t kIndexFlipLeft = 0;

  // Calls `multiply(stage, meanwhile)` for each step, the last first: only that one needs tests at
  // the edge.
  template <class Multiply>
  static JAX_MMA_DEVICE void run(const TiledParameters<Config>& parameters,
                                 arch::SharedAddress memory, Tile tile, Range steps,
                                 Multiply multiply) {
    RegisterPipeline held(parameters, tile);
    held.template fetch<true>(steps.end - 1);
    held.store(memory);
    arch::SharedAddress stage = memory;
    if (steps.end - steps.begin > 1) held.template fetch<false>(steps.end - 2);
    arch::sync_block();

#pragma unroll 1
    for (uint32_t next = steps.end - 1; next > steps.begin; --next) {
      const arch::SharedAddress other = 2 * memory + Stage::kBytes - stage;
      // Without branches the compiler can interleave all this with the products. So at the end the
      // first step is requested twice.
      multiply(stage, [&] {
        held.store(other);
        held.template fetch<false>(larger(next, steps.begin + 2) - 2);
      });
      arch::sync_block();
      stage = other;
    }
    multiply(stage, [] {});
    arch::sync_block();
  }

 private:
  JAX_MMA_DEVICE RegisterPipeline(const TiledParameters<Config>& parameters, Tile tile)
      : weight_(parameters.weight, parameters.weight_batch.matrix(tile.batch), tile.row),
        tokens_(parameters.tokens, parameters.token_batch.matrix(tile.batch), tile.token),
        scale_array_(parameters.scales),
        row_scales_(scale_array_, parameters.weight_batch.matrix(tile.batch),
                    parameters.schedule.rows, tile.row + arch::thread_index() % Config::kRows) {}

  template <bool kRagged>
  JAX_MMA_DEVICE void fetch(uint32_t step) {
    weight_.template fetch<kRagged>(step);
    tokens_.template fetch<kRagged>(step);
    if constexpr (Config::kGroupDepth != 0) {
#pragma unroll
      for (uint32_t round = 0; round < Stage::kRounds; ++round) {
        scales_[round] =
            row_scales_.at(scale_array_, step * Config::kDepth + round * Config::kRoundDepth);
      }
    }
  }

  JAX_MMA_DEVICE void store(arch::SharedAddress stage) const {
    weight_.store(stage);
    tokens_.store(stage + Stage::kTokenOffset);
    if (Config::kGroupDepth != 0 && arch::thread_index() < Config::kRows) {
#pragma unroll
      for (uint32_t round = 0; round < Stage::kRounds; ++round) {
        arch::store_shared(stage + Stage::scale_offset(round, arch::thread_index()),
                           widen<float>(scales_[round]));
      }
    }
  }

  StagedOperand<typename Config::Weight, Config::kDepth, Config::kThreads> weight_;
  StagedOperand<typename Config::Tokens, Config::kDepth, Config::kThreads> tokens_;
  ScaleArray scale_array_;
  RowScales<Scale, Config::kGroupDepth> row_scales_;
  Scale scales_[Stage::kRounds];
};

}  // namespace jax_mma
