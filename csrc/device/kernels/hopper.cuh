// The Hopper kernel: result[row, token] = epilogue(sum over depth of weight * tokens).
//
// The weight is wgmma's A operand, the only one that can be sparse. Tokens lie on its N, which runs
// from 8 to 256, so one kernel serves decoding and training alike.
//
// Blocks are persistent. In each, one producer thread keeps a ring of stages filled by TMA, running
// ahead into the next tile, while consumer warpgroups multiply, each on its own rows of the tile.
// TMA fills what lies past an edge with zeros and clips stores, so ragged tiles need no special
// code.
//
// The tile's shape is compiled in. Sizes, the cluster's shape and split-K are launch arguments.
#pragma once

#include "kernels/hopper_stage.cuh"
#include "tile/epilogue.cuh"
#include "tile/group_scales.cuh"
#include "tile/output.cuh"
#include "tile/partial_sums.cuh"
#include "tile/ring.cuh"
#include "tile/schedule.cuh"

namespace jax_mma {

template <class Config>
class HopperKernel {
 public:
  struct Parameters {
    arch::TensorMap weight_map, index_map, token_map, output_map;
    OutputArray output;
    ScaleArray scales;
    typename Epilogue<Config>::Arrays terms;
    BatchMap<Config::kBatchAxes> weight_batch, token_batch;
    Schedule schedule;
    uint32_t weight_is_read_once;
  };

  static JAX_MMA_DEVICE void run(const Parameters& parameters) {
    const Schedule& schedule = parameters.schedule;
    const uint32_t warp = arch::warp_index();
    const arch::SharedAddress memory = arch::shared_memory();
    const StageRing ring(memory, memory + kBarrierOffset);
    const Seat seat = schedule.seat(arch::cluster_rank());

    if (warp == kProducerWarp && arch::elect_one()) prefetch_tensor_maps(parameters);
    if (warp == 0) ring.initialize(kConsumerWarps * schedule.patch_blocks());
    arch::sync_warp();
    if (schedule.cluster_blocks() > 1) {
      arch::sync_cluster();
    } else {
      arch::sync_threads(kBlockBarrier, Config::kThreads);
    }

    if (warp >= kProducerWarp) {
      arch::shrink_registers<Config::kProducerRegisters>();
      if (warp == kProducerWarp && arch::elect_one()) produce(parameters, ring, seat);
      arch::sync_warp();
      if (schedule.splits > 1) arch::sync_cluster();  // the consumers' in publish_partial_sums
    } else {
      arch::grow_registers<Config::kConsumerRegisters>();
      consume(parameters, memory, ring, seat, warp / 4);
    }

    // Other blocks may still signal this one's barriers or read its partial sums.
    if (schedule.cluster_blocks() > 1) arch::sync_cluster();
  }

 private:
  using Stage = HopperStage<Config>;
  using StageRing = Ring<Config::kStages, Stage::kBytes>;
  using Sums = typename Stage::Sums;
  static constexpr uint32_t kRowRun = Config::WeightTile::kRowRun;
  using Writer = OutputWriter<typename Config::OutputElement, Config::kTokens,
                              Config::kOutputRowsContiguous, kRowRun, Config::kOutputBuffers>;

  static constexpr uint32_t kConsumerThreads = Config::kConsumers * arch::kWarpgroupThreads;
  static constexpr uint32_t kConsumerWarps = kConsumerThreads / arch::kWarpThreads;
  static constexpr uint32_t kProducerWarp = kConsumerWarps;
  using Partials = PartialSums<kConsumerThreads>;
  enum : uint32_t { kBlockBarrier, kConsumerBarrier, kFirstWriterBarrier };

  // Shared memory holds the ring's stages, each consumer's output buffers, and the ring's barriers.
  static constexpr uint32_t kOutputOffset = Config::kStages * Stage::kBytes;
  static constexpr uint32_t kBarrierOffset = kOutputOffset + Config::kConsumers * Writer::kBytes;

  static_assert(Config::kSharedBytes == kBarrierOffset + StageRing::kBarrierBytes);
  static_assert(Config::kThreads == kConsumerThreads + arch::kWarpgroupThreads);

  // What a thread keeps for one of its rows while it works on a tile.
  struct Row {
    uint32_t index;
    Epilogue<Config> epilogue;
    RowScales<typename Config::ScaleElement, Config::kGroupDepth> scales;
  };
  using Rows = Row[Stage::kSlices][2];

  static JAX_MMA_DEVICE void prefetch_tensor_maps(const Parameters& parameters) {
    arch::prefetch_tensor_map(parameters.weight_map);
    if constexpr (Config::Instruction::kSparse) arch::prefetch_tensor_map(parameters.index_map);
    arch::prefetch_tensor_map(parameters.token_map);
    if (parameters.output.aligned) arch::prefetch_tensor_map(parameters.output_map);
  }

  template <class Work>
  static JAX_MMA_DEVICE void for_each_tile(const Schedule& schedule, Seat seat, Work work) {
    const uint32_t clusters = arch::block_count() / schedule.cluster_blocks();
    for (uint32_t patch = arch::block_index() / schedule.cluster_blocks(); patch < schedule.patches;
         patch += clusters) {
      work(schedule.tile<Config::kRows, Config::kTokens>(patch, seat));
    }
  }

  static JAX_MMA_DEVICE void produce(const Parameters& parameters, StageRing ring, Seat seat) {
    const Schedule& schedule = parameters.schedule;
    const auto ranks = [&](Seat first, Seat second) {
      return static_cast<uint16_t>(1 << schedule.rank(first) | 1 << schedule.rank(second));
    };
    // A weight that streams through once should not push the tokens out of L2.
    const TileSource weight{parameters.weight_map,
                            arch::cache_policy(parameters.weight_is_read_once),
                            schedule.cluster_tokens == 2, seat.token,
                            ranks({seat.row, 0, seat.split}, {seat.row, 1, seat.split})};
    const TileSource tokens{parameters.token_map, arch::cache_policy(false),
                            schedule.cluster_rows == 2, seat.row,
                            ranks({0, seat.token, seat.split}, {1, seat.token, seat.split})};
    const Range steps = schedule.steps_of(seat);

    for_each_tile(schedule, seat, [&](Tile tile) {
      const uint32_t weight_matrix = parameters.weight_batch.matrix(tile.batch);
      const uint32_t token_matrix = parameters.token_batch.matrix(tile.batch);
#pragma unroll 1
      for (uint32_t step = steps.begin; step < steps.end; ++step, ring.advance()) {
        const uint32_t depth = step * Config::kDepth;
        const arch::SharedAddress full = ring.acquire(Stage::kLoadedBytes);
        Stage::load(ring.stage(), weight, parameters.index_map, {weight_matrix, tile.row, depth},
                    tokens, {token_matrix, tile.token, depth}, full);
      }
    });
  }

  static JAX_MMA_DEVICE void consume(const Parameters& parameters, arch::SharedAddress memory,
                                     StageRing ring, Seat seat, uint32_t consumer) {
    const Schedule& schedule = parameters.schedule;
    const uint32_t first_row = consumer * Stage::kSlices * kSliceRows;
    Writer writer(parameters.output_map, parameters.output, schedule,
                  memory + kOutputOffset + consumer * Writer::kBytes,
                  kFirstWriterBarrier + consumer);
    // With split-K a cluster has only one patch, so the idle ring can hold the sums at its end.
    static_assert(sizeof(Sums) * kConsumerThreads <= kOutputOffset || !Config::kCanSplit);
    const Partials partials(memory, arch::thread_index());

    for_each_tile(schedule, seat, [&](Tile tile) {
      tile.row += first_row;
      Rows rows;
      for_each_row([&](uint32_t slice, uint32_t half) {
        Row& row = rows[slice][half];
        row.index = tile.row + slice * kSliceRows + slice_row<kRowRun>(half);
        row.epilogue.start_row(parameters.terms, schedule, tile.batch, row.index);
        row.scales = {parameters.scales, parameters.weight_batch.matrix(tile.batch), schedule.rows,
                      row.index};
      });

      Sums sums = {};
      accumulate(sums, parameters, ring, seat, rows, first_row);
      if (schedule.splits > 1) publish_partial_sums(sums, partials);
      write_results(sums, partials, parameters, writer, seat, rows, tile, consumer);
    });
    writer.finish();
  }

  // The main loop.
  static JAX_MMA_DEVICE void accumulate(Sums& sums, const Parameters& parameters, StageRing& ring,
                                        Seat seat, const Rows& rows, uint32_t first_row) {
    const Schedule& schedule = parameters.schedule;
    const Range steps = schedule.steps_of(seat);
    const Writers writers{schedule.rank({0, 0, seat.split}), schedule.patch_blocks()};
    arch::SharedAddress previous_stage_empty = 0;

    // Scales are requested a whole step before their use, to hide the latency of global memory.
    typename Stage::Scales scales = {}, next_scales = {};
    const auto advance_scales = [&](uint32_t next_step) {
      if constexpr (Config::kGroupDepth != 0) {
#pragma unroll
        for (uint32_t round = 0; round < Stage::kRounds; ++round) {
          for_each_row([&](uint32_t slice, uint32_t half) {
            scales[round][slice][half] = next_scales[round][slice][half];
            next_scales[round][slice][half] = rows[slice][half].scales.at(
                parameters.scales, next_step * Config::kDepth + round * Config::kRoundDepth);
          });
        }
      }
    };
    advance_scales(steps.begin);

#pragma unroll 1
    for (uint32_t step = steps.begin; step < steps.end; ++step, ring.advance()) {
      advance_scales(step + 1);
      ring.wait_until_full();
      Stage(ring.stage(), first_row).multiply(sums, scales);
      if constexpr (Stage::kGroupsInFlight == 0) {
        writers.release(ring.empty_barrier());
      } else {
        if (step > steps.begin) writers.release(previous_stage_empty);
        previous_stage_empty = ring.empty_barrier();
      }
    }
    if constexpr (Stage::kGroupsInFlight > 0) {
      arch::wgmma_wait<0>();
      if (steps.end > steps.begin) writers.release(previous_stage_empty);
    }
    Stage::pin(sums);
  }

  static JAX_MMA_DEVICE void publish_partial_sums(const Sums& sums, Partials partials) {
    arch::sync_threads(kConsumerBarrier, kConsumerThreads);
#pragma unroll
    for (uint32_t slice = 0; slice < Stage::kSlices; ++slice) {
      partials.publish(sums[slice], slice * Stage::kSliceValues);
    }
    arch::sync_cluster();
  }

  static JAX_MMA_DEVICE void write_results(const Sums& sums, Partials partials,
                                           const Parameters& parameters, Writer& writer, Seat seat,
                                           Rows& rows, Tile tile, uint32_t consumer) {
    const Schedule& schedule = parameters.schedule;
    // The splits take the chunks in turn, starting at a different one for each consumer.
    uint32_t owner = consumer % schedule.splits;
#pragma unroll
    for (uint32_t slice = 0; slice < Stage::kSlices; ++slice) {
#pragma unroll
      for (uint32_t first = 0; first < Stage::kSliceValues; first += Writer::kChunkValues) {
        const Tile origin{tile.batch, tile.row + slice * kSliceRows, tile.token + 2 * first};
        const bool wanted =
            owner == seat.split && origin.row < schedule.rows && origin.token < schedule.tokens;
        owner = owner + 1 == schedule.splits ? 0 : owner + 1;
        if (!wanted) continue;

        typename Config::Sum totals[Writer::kChunkValues];
#pragma unroll
        for (uint32_t i = 0; i < Writer::kChunkValues; ++i) totals[i] = sums[slice][first + i];
        if (schedule.splits > 1) {
          partials.gather(totals, slice * Stage::kSliceValues + first, schedule, seat);
        }

        typename Config::EpilogueResult results[Writer::kChunkValues];
#pragma unroll
        for (uint32_t i = 0; i < Writer::kChunkValues; ++i) {
          Row& row = rows[slice][accumulator_half(i)];
          results[i] = row.epilogue(totals[i], parameters.terms, schedule,
                                    {tile.batch, row.index, origin.token + accumulator_token(i)});
        }
        writer.write(results, origin);
      }
    }
  }

  template <class Body>
  static JAX_MMA_DEVICE void for_each_row(Body body) {
#pragma unroll
    for (uint32_t i = 0; i < 2 * Stage::kSlices; ++i) body(i / 2, i % 2);
  }
};

}  // namespace jax_mma
