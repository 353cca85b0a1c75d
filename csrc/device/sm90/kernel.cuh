// The sm_90 (Hopper) kernel: C[m, n] = epilogue(sum over k of A[m, k] * B[n, k]).
//
// A is the weight, because only wgmma's A operand can be sparse. B holds the activations. wgmma's N
// runs from 8 to 256, so one kernel serves decoding and training alike.
//
// CTAs are persistent. In each, one producer thread keeps a pipeline of stages filled by TMA, and
// runs ahead into the next tile. Consumer warpgroups multiply, each on its own rows of the tile.
// TMA fills what lies past an edge with zeros and clips stores, so ragged tiles need no special
// code.
//
// A gate has two weights, whose sums for one row meet in the same thread. A ragged product differs
// only in the tiles that the scheduler hands out, and in how their ends are cut.
//
// The tile's shape is compiled in. Sizes, the cluster's shape and split-K are launch arguments.
#pragma once

#include "common/epilogue.cuh"
#include "sm90/output.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/residual.cuh"
#include "sm90/split_k.cuh"
#include "sm90/stage.cuh"
#include "sm90/tiles.cuh"

namespace jax_mma {

template <class Config>
class Sm90Kernel {
 public:
  struct Parameters {
    WeightMaps weight_maps[Config::kWeights];
    arch::TensorMap b_map, output_map, residual_map;
    OutputArray output;
    typename Epilogue<Config>::Arrays terms;
    BatchMap<Config::kBatchAxes> a_batch, b_batch;
    Schedule schedule;
    uint32_t a_is_read_once;
    // The lines of one copy of B. They stop at the last token, because TMA is slow to fill lines
    // with zeros. What then stays in smem reaches only columns that are never stored.
    uint32_t b_box_lines;
    ScaleArray a_scales, b_scales, up_scales;
    GroupArray groups;
  };

  static JAX_MMA_DEVICE void run(const Parameters& parameters) {
    const Schedule& schedule = parameters.schedule;
    const uint32_t warp = arch::warp_index();
    const arch::SmemAddress smem = arch::smem_start();
    const Pipeline pipeline(smem, smem + kBarrierOffset);
    const CtaCoord cta = schedule.cta(arch::cluster_rank());

    if (warp == kProducerWarp && arch::elect_one()) prefetch_tensor_maps(parameters);
    if (warp == 0) {
      if (is_split(schedule) && arch::elect_one()) reduction_in(smem, schedule, cta).initialize();
      pipeline.initialize(kConsumerWarps * schedule.multicast_ctas(),
                          Scales::kOfA ? arch::kWarpThreads : 0);
    }
    arch::sync_warp();
    const Tiles tiles(schedule, parameters.groups, cta);
    // Splits of K meet only at the end, but a multicast needs the other CTA's barriers at once.
    if (schedule.multicast_ctas() > 1) {
      arch::sync_cluster_relaxed();
    } else {
      arch::sync_threads(kCtaBarrier, Config::kThreads);
    }

    if (warp >= kProducerWarp) {
      arch::dealloc_registers<Config::kProducerRegisters>();
      if (warp == kProducerWarp) produce(parameters, tiles, pipeline, cta);
      if constexpr (Scales::kOfA) {
        const uint32_t turn = warp - kFirstScaleWarp;
        if (turn < kScaleWarps) produce_scales(parameters, tiles, pipeline, turn);
      }
      if constexpr (Config::kRagged == Ragged::kN) {
        if (warp == kClearingWarp) tiles.clear_other_tokens(parameters.output.data);
      }
      arch::sync_warp();
      // Every thread must join the cluster barrier that consumers reach in exchange_sums.
      if (is_split(schedule) && tiles.has_any()) arch::sync_cluster_relaxed();
    } else {
      arch::alloc_registers<Config::kConsumerRegisters>();
      consume(parameters, tiles, smem, pipeline, cta, warp / 4);
    }
  }

 private:
  using Stage = Sm90Stage<Config>;
  using Pipeline = TmaPipeline<Config::kStages, Stage::kBytes>;
  using Tiles = ClusterTiles<Config>;
  using Scales = typename Stage::Scales;
  using Accumulators = typename Stage::Accumulators;
  static constexpr uint32_t kRowRun = Config::ATile::kRowRun;
  using Writer = OutputWriter<Config>;
  using Chunks = typename Writer::Chunks;
  // Only TMA ever writes what comes before a stage's scales.
  using Residuals = Residual<Config, Stage::kScaleOffset>;

  static constexpr uint32_t kConsumerThreads = Config::kConsumers * arch::kWarpgroupThreads;
  static constexpr uint32_t kConsumerWarps = kConsumerThreads / arch::kWarpThreads;
  static constexpr uint32_t kProducerWarp = kConsumerWarps, kFirstScaleWarp = kProducerWarp + 1;
  static constexpr uint32_t kClearingWarp = kProducerWarp + 3;
  // A warp must see every phase of a barrier on which it waits, or at least the one before.
  static constexpr uint32_t kScaleWarps = min(3, Config::kStages);
  // In each round of the epilogue a consumer writes one chunk, of which a thread has so many
  // values.
  static constexpr uint32_t kSubtileRounds = Config::kTileN / Chunks::kN;
  static constexpr uint32_t kRounds = Stage::kOutputSubtiles * kSubtileRounds;
  static constexpr uint32_t kChunkValues = Chunks::kN / 2;
  using Reduction = SplitKReduction<Config::kConsumers * kRounds, Config::kWeights * kChunkValues>;
  enum : uint32_t { kCtaBarrier, kConsumerBarrier, kFirstWriterBarrier };

  // Smem holds the pipeline's stages, each consumer's output buffers, and the barriers.
  static constexpr uint32_t kOutputOffset = Config::kStages * Stage::kBytes;
  static constexpr uint32_t kBarrierOffset = kOutputOffset + Config::kConsumers * Writer::kBytes;
  static constexpr uint32_t kReductionBarrierOffset = kBarrierOffset + Pipeline::kBarrierBytes;

  static_assert(Config::kSmemBytes == kReductionBarrierOffset + arch::kMbarrierBytes);
  static_assert(Config::kThreads == kConsumerThreads + arch::kWarpgroupThreads);

  // The host encodes its tensor maps with these boxes. A disagreement would corrupt smem or hang.
  static_assert(Config::ATile::kBox.is(Config::kABoxBytes, Config::kABoxLines));
  static_assert(Config::BTile::kBox.is(Config::kBBoxBytes, Config::kBBoxLines));
  static_assert(Stage::kMetadataBox.is(Config::kMetadataBoxBytes, Config::kMetadataBoxLines));
  static_assert(Chunks::Panels::kBox.is(Config::kOutputBoxBytes, Config::kOutputBoxLines));

  // What a thread keeps for one of its rows while it works on a tile.
  struct Row {
    uint32_t index;
    Epilogue<Config> epilogue;
  };
  using Rows = Row[Stage::kOutputSubtiles][2];

  static JAX_MMA_DEVICE bool is_split(const Schedule& schedule) {
    return Config::kCanSplit && schedule.split_k > 1;
  }

  // With split-K a cluster has only one cluster tile, so after the main loop the stages are idle
  // and can take the other splits' sums. The planner sees to it that those fit.
  static JAX_MMA_DEVICE Reduction reduction_in(arch::SmemAddress smem, const Schedule& schedule,
                                               CtaCoord cta) {
    return {schedule, cta, smem, smem + kReductionBarrierOffset};
  }

  // A thread's sums: its own accumulators, or with split-K the total of all splits'.
  struct Sums {
    const Accumulators& accumulators;
    const Schedule& schedule;
    Reduction reduction;
    uint32_t first_chunk;  // of this consumer

    JAX_MMA_DEVICE auto own(uint32_t round, uint32_t weight, uint32_t value) const {
      return accumulators[round / kSubtileRounds * Config::kWeights + weight]
                         [round % kSubtileRounds * kChunkValues + value];
    }

    JAX_MMA_DEVICE bool is_written_here(uint32_t round) const {
      return !is_split(schedule) || reduction.owns(first_chunk + round);
    }

    JAX_MMA_DEVICE auto piece(uint32_t round, uint32_t weight, uint32_t first) const {
      Array<typename Config::Accumulator, Chunks::kPieceValues> totals;
#pragma unroll
      for (uint32_t i = 0; i < Chunks::kPieceValues; ++i) totals[i] = own(round, weight, first + i);
      if (is_split(schedule)) {
        reduction.add_received(totals.values, first_chunk + round, weight * kChunkValues + first);
      }
      return totals;
    }
  };

  static JAX_MMA_DEVICE void prefetch_tensor_maps(const Parameters& parameters) {
#pragma unroll
    for (const WeightMaps& maps : parameters.weight_maps) {
      arch::prefetch_tensor_map(maps.values);
      if constexpr (Config::Instruction::kSparse) arch::prefetch_tensor_map(maps.metadata);
    }
    arch::prefetch_tensor_map(parameters.b_map);
    if (parameters.output.aligned) arch::prefetch_tensor_map(parameters.output_map);
  }

  // The whole warp finds the tiles, and one of its threads loads them.
  static JAX_MMA_DEVICE void produce(const Parameters& parameters, const Tiles& tiles,
                                     Pipeline pipeline, CtaCoord cta) {
    const Schedule& schedule = parameters.schedule;
    const auto rank_mask = [&](CtaCoord first, CtaCoord second) {
      return static_cast<uint16_t>(1 << schedule.rank(first) | 1 << schedule.rank(second));
    };
    // An A that streams through only once should not evict B from L2.
    const TileSource a{arch::cache_policy(parameters.a_is_read_once), schedule.cluster_n == 2,
                       cta.n * (Config::kABoxLines / 2),
                       rank_mask({cta.m, 0, cta.split}, {cta.m, 1, cta.split})};
    const TileSource b{arch::cache_policy(false), schedule.cluster_m == 2,
                       cta.m * parameters.b_box_lines,
                       rank_mask({0, cta.n, cta.split}, {1, cta.n, cta.split})};
    const uint32_t bytes = Stage::loaded_bytes(parameters.b_box_lines * schedule.cluster_m);

    tiles.for_each([&](Work work, Range iterations) {
      const OutputCoord tile = work.tile;
      const uint32_t a_matrix = parameters.a_batch.matrix(tile.batch);
      const uint32_t b_matrix = parameters.b_batch.matrix(tile.batch);
      if (arch::elect_one()) {
#pragma unroll 1
        for (uint32_t iteration = iterations.begin; iteration < iterations.end;
             ++iteration, pipeline.advance()) {
          const uint32_t k = Tiles::k_of(work, iteration);
          const arch::SmemAddress full = pipeline.acquire(bytes);
          Stage::load_a(pipeline.stage(), parameters.weight_maps, a, {a_matrix, tile.m, k}, full);
          Stage::load_b(pipeline.stage(), parameters.b_map, b, {b_matrix, tile.n, k}, full);
        }
        if constexpr (Config::kStagesResidual) {
          const uint32_t matrix = parameters.terms[Config::kResidualTerm].batch.matrix(tile.batch);
          Residuals::load(pipeline, parameters.residual_map, {matrix, tile.m, tile.n});
        }
      }
      arch::sync_warp();
    });
    // A CTA must not exit while others may still signal its barriers.
    if (schedule.multicast_ctas() > 1 && arch::elect_one()) pipeline.wait_until_all_empty();
  }

  // The scale warps take the stages in turn, so that each has several stages' time for its loads.
  static JAX_MMA_DEVICE void produce_scales(const Parameters& parameters, const Tiles& tiles,
                                            Pipeline pipeline, uint32_t turn) {
    tiles.for_each([&](Work work, Range iterations) {
      const OutputCoord tile = work.tile;
      const typename Scales::Filler filler(
          parameters.a_scales, parameters.up_scales, parameters.b_scales,
          parameters.a_batch.matrix(tile.batch), parameters.b_batch.matrix(tile.batch), tile.m,
          tile.n, [&](uint32_t row) {
            return Epilogue<Config>().start_row(parameters.terms, parameters.schedule, tile.batch,
                                                row);
          });
#pragma unroll 1
      for (uint32_t iteration = iterations.begin; iteration < iterations.end + Residuals::kStages;
           ++iteration, pipeline.advance()) {
        if (turn == 0) {
          const auto wait = [&] { pipeline.wait_until_empty(); };
          if (Config::kStagesResidual && iteration >= iterations.end) {
            wait();  // The residual's stages have no scales, but their barriers count on this warp.
          } else {
            filler.fill(pipeline.stage() + Stage::kScaleOffset, Tiles::k_of(work, iteration), wait);
          }
          pipeline.publish_stores();
        }
        turn = (turn == 0 ? kScaleWarps : turn) - 1;
      }
    });
  }

  static JAX_MMA_DEVICE void consume(const Parameters& parameters, const Tiles& tiles,
                                     arch::SmemAddress smem, Pipeline pipeline, CtaCoord cta,
                                     uint32_t consumer) {
    const Schedule& schedule = parameters.schedule;
    const uint32_t first_row = consumer * Stage::kOutputSubtiles * kSubtileM;
    Writer writer(parameters.output_map, parameters.output, schedule,
                  smem + kOutputOffset + consumer * Writer::kBytes, kFirstWriterBarrier + consumer);
    const Stage stages(first_row);
    const Producers producers(schedule.rank({0, 0, cta.split}), schedule.multicast_ctas());

    tiles.for_each([&](Work work, Range iterations) {
      OutputCoord& tile = work.tile;
      tile.m += first_row;
      Rows rows;
      typename Stage::Groups groups[Stage::kSubtiles];
#pragma unroll
      for (uint32_t i = 0; i < 2 * Stage::kOutputSubtiles; ++i) {
        const uint32_t subtile = i / 2, half = i % 2;
        Row& row = rows[subtile][half];
        row.index = tile.m + subtile * kSubtileM + subtile_row<kRowRun>(half);
        const OuterPowers powers =
            row.epilogue.start_row(parameters.terms, schedule, tile.batch, row.index);
#pragma unroll
        for (uint32_t weight = 0; weight < Config::kWeights; ++weight) {
          groups[subtile * Config::kWeights + weight][half] = {
              Scales::AScales::Adjustment::of(0, weight == 0 ? powers.a : powers.up), 1};
        }
      }
      if constexpr (Config::kRagged == Ragged::kK) clear_stray_tokens(pipeline, work, iterations);

      Accumulators accumulators = {};
      accumulate(accumulators, stages, pipeline, producers, iterations, groups);
      const Sums sums{accumulators, schedule, reduction_in(smem, schedule, cta),
                      consumer * kRounds};
      if (is_split(schedule)) exchange_sums(sums);
      write_results(sums, parameters, writer, pipeline, producers, rows, work, consumer);
    });
    writer.finish();
  }

  // The stage that holds a group's last tokens runs on into the next group. Both operands are
  // cleared there, since zero times a neighbour's NaN would still be NaN.
  static JAX_MMA_DEVICE void clear_stray_tokens(const Pipeline& pipeline, Work work,
                                                Range iterations) {
    const uint32_t own_tokens = (work.tokens.end - work.tokens.begin) % Config::kTileK;
    if (own_tokens == 0 || iterations.begin > 0 || iterations.end == 0) return;
    pipeline.wait_until_full();
    Stage::template clear_from<kConsumerThreads>(pipeline.stage(), own_tokens);
    arch::fence_async_proxy();
    arch::sync_threads(kConsumerBarrier, kConsumerThreads);
  }

  // The main loop.
  static JAX_MMA_DEVICE void accumulate(
      Accumulators& accumulators, const Stage& stages, Pipeline& pipeline, Producers producers,
      Range iterations, const typename Stage::Groups (&row_groups)[Stage::kSubtiles]) {
    arch::SmemAddress previous_stage_empty = 0;

    // Counting down spares the assembler from working out the end anew in every iteration.
#pragma unroll 1
    for (uint32_t left = iterations.end - iterations.begin; left > 0; --left, pipeline.advance()) {
      pipeline.wait_until_full();
      stages.at(pipeline.stage()).multiply(accumulators, row_groups);
      if constexpr (Stage::kCommitsInFlight == 0) {
        producers.release(pipeline.empty_barrier());
      } else {
        if (previous_stage_empty) producers.release(previous_stage_empty);
        previous_stage_empty = pipeline.empty_barrier();
      }
    }
    if constexpr (Stage::kCommitsInFlight > 0) {
      arch::wgmma_wait<0>();
      if (previous_stage_empty) producers.release(previous_stage_empty);
    }
    Stage::finish(accumulators);
  }

  static JAX_MMA_DEVICE void exchange_sums(const Sums& sums) {
    // After these two barriers no CTA of the cluster still reads its stages.
    arch::sync_threads(kConsumerBarrier, kConsumerThreads);
    arch::sync_cluster_relaxed();
#pragma unroll
    for (uint32_t round = 0; round < kRounds; ++round) {
      if (sums.is_written_here(round)) continue;
      sums.reduction.send(sums.first_chunk + round, [&](uint32_t i) {
        return sums.own(round, i / kChunkValues, i % kChunkValues);
      });
    }
    sums.reduction.wait_until_received();
  }

  static JAX_MMA_DEVICE void write_results(const Sums& sums, const Parameters& parameters,
                                           Writer& writer, Pipeline& pipeline, Producers producers,
                                           Rows& rows, Work work, uint32_t consumer) {
    constexpr bool kRaggedN = Config::kRagged == Ragged::kN;
    const Schedule& schedule = parameters.schedule;
    const uint32_t end_n = kRaggedN ? work.tokens.end : schedule.n;
#pragma unroll
    for (uint32_t round = 0; round < kRounds; ++round) {
      const uint32_t subtile = round / kSubtileRounds, column = round % kSubtileRounds * Chunks::kN;
      const OutputCoord origin{kRaggedN ? 0 : work.tile.batch, work.tile.m + subtile * kSubtileM,
                               work.tile.n + column};
      arch::SmemAddress residual = 0;
      if constexpr (Config::kStagesResidual) residual = Residuals::await(pipeline, round, consumer);
      if (sums.is_written_here(round) && origin.m < schedule.m && origin.n < end_n) {
        compute_chunk(writer.buffer(), residual, sums, parameters, rows[subtile], work, round);
        writer.send(origin, end_n);
      }
      if constexpr (Config::kStagesResidual) Residuals::release(pipeline, producers, round);
    }
  }

  // Applies the epilogue to a round's chunk, and stores it in smem.
  static JAX_MMA_DEVICE void compute_chunk(arch::SmemAddress chunk, arch::SmemAddress residual,
                                           const Sums& sums, const Parameters& parameters,
                                           Row (&rows)[2], Work work, uint32_t round) {
    const uint32_t column = round % kSubtileRounds * Chunks::kN;
    const Schedule& schedule = parameters.schedule;
    const bool is_empty_group = Config::kRagged == Ragged::kK && work.tokens.end == 0;
#pragma unroll
    for (uint32_t n = 0; n < Chunks::kN; n += Chunks::kPieceN) {
      const auto own = sums.piece(round, 0, n / 2);
      const auto up = Config::kGated ? sums.piece(round, 1, n / 2) : own;
      Array<typename Config::ResidualElement, Chunks::kPieceValues> residuals;
      if constexpr (Config::kStagesResidual) residuals = Residuals::Chunks::load(residual, n);

      typename Config::EpilogueResult results[Chunks::kPieceValues];
#pragma unroll
      for (uint32_t i = 0; i < Chunks::kPieceValues; ++i) {
        Row& row = rows[accumulator_half(i)];
        const OutputCoord element{work.tile.batch, row.index,
                                  work.tile.n + column + n + accumulator_column(i)};
        if constexpr (Config::kStagesResidual) {
          results[i] = row.epilogue.template with_term<Config::kResidualTerm>(
              residuals[i], own[i], parameters.terms, schedule, element);
        } else {
          results[i] = row.epilogue(own[i], up[i], parameters.terms, schedule, element);
        }
        if (is_empty_group) results[i] = 0;
      }
      Chunks::store(chunk, n, results);
    }
  }
};

}  // namespace jax_mma
