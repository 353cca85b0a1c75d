"""The family of Hopper's kernel, csrc/device/sm90: its candidates, their cost and their launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice, product
from math import gcd, log2, prod, sqrt
from typing import Self

from jax_mma.isa.dtypes import F32, S4, U4, NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.nvidia import WGMMA
from jax_mma.isa.target import Target
from jax_mma.plan.arithmetic import MAX_INTERVAL_K, Arithmetic, choose_arithmetic, with_scaled_codes
from jax_mma.plan.config import MAX_SIZE, GpuConfig, Members, check_sizes, overlapped
from jax_mma.plan.launch import Launch, Parameter, Pointer, TensorMap
from jax_mma.plan.problem import (
    METADATA_WORD_K,
    Layout,
    Operand,
    Problem,
    Ragged,
    Unsupported,
    block_values,
    ceil_div,
    round_up,
)

# Each is (tile_m, tile_n). Nothing else that is compiled in depends on the sizes, so this list
# bounds the binaries that all token counts on one weight can need.
TILES = (
    (64, 64),
    (128, 8),
    (128, 16),
    (128, 32),
    (128, 64),
    (128, 128),
    (128, 192),
    (128, 256),
    (256, 128),
    (256, 192),
)

_WGMMA_M = 64
_WARP_THREADS = 32
_WARPGROUP_THREADS = 128
_SM_REGISTERS = 65536
_SM_SMEM_BYTES = 228 * 1024
_RESERVED_SMEM_BYTES = 1024  # by the system, for each CTA
_MAX_CLUSTER_CTAS = 8
_USUAL_CLUSTER_CTAS = (1, 2, 4)
_GPC_TPCS = 9  # at most, of two SMs each
_SWIZZLE_BYTES = 128
_TILE_ALIGNMENT = 8 * _SWIZZLE_BYTES
_TMA_ALIGNMENT = 16
_BOX_ALIGNMENT = 128  # in smem

_METADATA_PADDING_ROWS = 16  # They put successive lines of metadata into different banks.
_BARRIER_BYTES = 8
_STAGE_BARRIER_BYTES = 2 * _BARRIER_BYTES
_MAX_STAGES = 12
_MAX_OUTPUT_BUFFERS = 4
_MAX_BATCH_MMAS = 4
_NARROW_TILE_N = 64
_WIDE_TILE_N = 128
_SPARE_REGISTERS = 24  # for addresses, counters and a conversion's temporaries

_SMEM_TILES = {
    Layout.K_MAJOR: "KMajorTile",
    Layout.MN_MAJOR: "MnMajorTile",
    Layout.SPARSE: "BlockedTile",
    Layout.PACKED: "BlockedTile",
}

# The cost model has published figures for the H100 SXM, and estimates. None was fitted to this
# kernel. Rates are in bytes a cycle for each SM, and times in cycles.
_MEMORY_RATE = 13
_L2_RATE = 40
_INTAKE_RATE = 64
_SMEM_RATE = 128
_REMOTE_SMEM_RATE = 24
_MEMORY_LATENCY = 1800  # of a copy while the memory is busy
_INTERVAL_LATENCY = 130  # from an interval's first wgmma to the end of its wait
_CLUSTER_BARRIER_CYCLES = 250
_MIN_WGMMA_CYCLES = 16
_CONVERSION_CYCLES = 32  # to convert the A of one wgmma
_INT4_CONVERSION_CYCLES = 22
_OUTPUTS_PER_CYCLE = 12
_TIE = 1.005
_CLEAR_WIN = 1.1


@dataclass(frozen=True, kw_only=True)
class Sm90Config(GpuConfig):
    family = "sm90"
    kernel = "Sm90Kernel"

    interval_k: int  # that has one scale, and is promoted at once
    batch_k: int = 0  # that is converted while the last batch runs; 0 without such overlap
    ctas_per_sm: int

    # Candidates

    @classmethod
    def candidates(
        cls, problem: Problem, target: Target, instructions: Sequence[Instruction], *, pinned: bool
    ) -> Iterator[tuple[float, Self]]:
        instructions = [each for each in instructions if each.family == "wgmma"]
        if not instructions:
            return
        check_sizes(problem)
        matching = [each for each in instructions if each.sparse == problem.a.sparse]
        if not matching:
            raise Unsupported("a sparse operand needs the sparse form of wgmma")
        arithmetic, _ = choose_arithmetic(problem, target, matching)
        if problem.ragged is Ragged.K:
            layouts = {problem.a.layout, _b_layout(problem, arithmetic)}
            if layouts != {Layout.MN_MAJOR} or problem.a.scales or problem.a.is_paired:
                raise Unsupported("wgmma sums over groups only where each token is a plain row")

        # A tile that is mostly empty never wins, and planning it would slow every decoder's trace.
        widest = max(4 * problem.n, _NARROW_TILE_N)
        configs: list[Self] = []
        allowed: list[Self] = []
        for tile_m, tile_n in TILES:
            if pinned or tile_n <= widest or not allowed:
                configs += islice(cls._of_tile(problem, target, arithmetic, tile_m, tile_n), 1)
                allowed = [config for config in configs if config.instruction in matching]
        if not configs:
            raise Unsupported("no tile of the wgmma kernel has room for these operands")
        if not allowed:
            usable = ", ".join(dict.fromkeys(config.instruction.name for config in configs))
            raise Unsupported(f"that instruction does not fit this product; these do: {usable}")
        for config in allowed:
            _ = config.cycles  # It fills the caches that all its clusters then share.
            for clustered in config._in_clusters(pinned):
                yield clustered.cycles * clustered._handicap, clustered

    @classmethod
    def _of_tile(
        cls, problem: Problem, target: Target, arithmetic: Arithmetic, tile_m: int, tile_n: int
    ) -> Iterator[Self]:
        """The configs of one tile that fit an SM, the most desirable first.

        Narrow tiles wait for memory, not for the tensor cores. Two of them to an SM hide each
        other's start and end, and let clusters of any size be resident together. Next come four
        stages, and then deep stages and long intervals, which spend the least on barriers.
        """
        if _b_layout(problem, arithmetic) is Layout.MN_MAJOR and tile_n % 64:
            return  # Such a B needs whole lines of 128 bytes.
        arithmetic = with_scaled_codes(problem, arithmetic, tile_n)
        instruction = WGMMA[arithmetic.a_type, arithmetic.b_type, tile_n, problem.a.sparse]
        min_tile_k = 8 * _SWIZZLE_BYTES // arithmetic.b_type.bits
        occupancies = [(2, 4), (2, 3)] if tile_n <= _NARROW_TILE_N else []
        if tile_m > _WGMMA_M:
            occupancies += [(1, 4), (1, 3), (1, 2)]
        for (ctas_per_sm, min_stages), tile_k in product(occupancies, (256, 128, 64)):
            config = cls(
                problem=problem,
                target=target,
                arithmetic=arithmetic,
                instruction=instruction,
                tile_m=tile_m,
                tile_n=tile_n,
                tile_k=tile_k,
                interval_k=tile_k,
                ctas_per_sm=ctas_per_sm,
            )
            if tile_k >= min_tile_k:
                fitting = config._with_intervals_that_fit()
                yield from (each for each in fitting if each.stages >= min_stages)

    def _with_intervals_that_fit(self) -> Iterator[Self]:
        arithmetic, mma_k = self.arithmetic, self.instruction.k
        interval_k = gcd(self.tile_k, self.problem.a.group_size)
        if arithmetic.promotes:
            interval_k = gcd(interval_k, MAX_INTERVAL_K)
        if self.a_in_registers and arithmetic.products == 1:
            # A batch overlaps with another of the same sum.
            summed_k = interval_k if arithmetic.promotes else self.tile_k
            longest = max(mma_k, min(summed_k // 2, _MAX_BATCH_MMAS * mma_k))
            options = [(interval_k, each) for each in _halvings(longest, mma_k)]
        else:
            # One wgmma between waits would leave the tensor cores idle, unless a group forces that.
            shortest = mma_k if arithmetic.products > 1 else min(interval_k, 2 * mma_k)
            options = [(each, 0) for each in _halvings(interval_k, shortest)]
        for interval_k, batch_k in options:
            config = replace(self, interval_k=interval_k, batch_k=batch_k)
            if config._live_registers + _SPARE_REGISTERS <= config.consumer_registers:
                yield config

    def _in_clusters(self, pinned: bool) -> Iterator[Self]:
        problem = self.problem
        # Each CTA of a multicast pair loads half of a box's lines, in whole swizzle patterns.
        can_share_b = self.tile_n >= 16
        can_share_a = not problem.a.layout.blocked or self._a_blocks >= 2
        has_two_columns = self._expected_n > self.tile_n
        along_m = (1, 2) if can_share_b and (pinned or problem.m > self.tile_m) else (1,)
        along_n = (1, 2) if can_share_a and (pinned or has_two_columns) else (1,)
        for cluster_m, cluster_n in product(along_m, along_n):
            unsplit = self._in_cluster(cluster_m, cluster_n, 1)
            if unsplit.cluster_tiles > MAX_SIZE:
                continue
            yield unsplit
            max_split_k = _MAX_CLUSTER_CTAS // unsplit.cluster_ctas if self._can_split else 1
            if not pinned:
                leaves_sms_idle = unsplit.expected_cluster_tiles < 2 * unsplit.resident_clusters
                depth = problem.mean_group if problem.ragged is Ragged.K else problem.k
                max_split_k = min(max_split_k, depth // self.tile_k) if leaves_sms_idle else 1
            for split_k in range(2, max_split_k + 1):
                yield self._in_cluster(cluster_m, cluster_n, split_k)

    def _in_cluster(self, cluster_m: int, cluster_n: int, split_k: int) -> Self:
        """Unlike `replace` it keeps the cached properties, none of which depends on the cluster."""
        config = object.__new__(type(self))
        vars(config).update(vars(self), cluster_m=cluster_m, cluster_n=cluster_n, split_k=split_k)
        return config

    # Operands

    @cached_property
    def a(self) -> Operand:
        return self.problem.a.aligned()

    @cached_property
    def b(self) -> Operand:
        arithmetic = self.arithmetic
        layout = _b_layout(self.problem, arithmetic)
        b = replace(self.problem.b, type=arithmetic.b_type, layout=layout, parts=arithmetic.b_parts)
        return b.aligned()

    @cached_property
    def a_in_registers(self) -> bool:
        """Whether A passes through registers, to be converted or transposed on its way."""
        a = self.problem.a
        wgmma_cannot_read = a.layout is Layout.MN_MAJOR and a.type.bits != 16
        return wgmma_cannot_read or a.type != self.arithmetic.a_type

    @cached_property
    def _weights(self) -> int:
        return 2 if self.problem.a.is_paired else 1

    @cached_property
    def _expected_n(self) -> int:
        """How many columns share one matrix of A."""
        return self.problem.mean_group if self.problem.ragged is Ragged.N else self.problem.n

    @property
    def _stored_tile_k(self) -> int:
        return self.tile_k // 2 if self.instruction.sparse else self.tile_k

    @property
    def _a_blocks(self) -> int:
        """How many blocks of a sparse or packed A one stage holds along K."""
        return self.tile_k // self.problem.a.block_k

    # Registers

    @property
    def consumers(self) -> int:
        return min(2, self.tile_m // _WGMMA_M)

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * _WARPGROUP_THREADS

    @property
    def producer_registers(self) -> int:
        """The search for a tile's group needs more, and so do the scales that are on their way."""
        a, b = self.problem.a, self.problem.b
        if not a.scales:
            return 40 if self.ctas_per_sm == 1 else 48 if self.problem.ragged else 32
        has_more_arrays = b.scales or a.is_paired or a.has_zero_points or a.scale_terms
        has_many_loads = has_more_arrays or self.problem.ragged
        return (56 if self.ctas_per_sm == 1 else 48) + (16 if has_many_loads else 0)

    @property
    def consumer_registers(self) -> int:
        at_entry = _SM_REGISTERS // (self.threads * self.ctas_per_sm) // 8 * 8
        pool = at_entry * (self.consumers + 1) - self.producer_registers
        return min(232, pool // self.consumers // 8 * 8)

    @property
    def _live_registers(self) -> int:
        """What a consumer's thread holds at once. Only the compiler knows if the rest fits too."""
        a, promotes, parts = self.problem.a, self.arithmetic.promotes, self.arithmetic.a_parts
        subtiles = self._weights * self.tile_m // _WGMMA_M // self.consumers
        accumulators = (subtiles + promotes) * self.tile_n // 2

        fetched_k = self.batch_k or self.interval_k
        fragments = ceil_div(fetched_k, 64) if a.sparse else 0  # the metadata
        if self.a_in_registers:
            fragments += 4 * parts * fetched_k // self.instruction.k
        if self.batch_k:
            fragments *= 2
        elif not promotes:
            fragments *= subtiles  # Otherwise the subtiles take turns.
        if parts > 1:
            fragments += 8  # for what remains of a value that is being split

        # A row has its terms, and the constants of its conversion.
        terms = sum(not term.varies_along_n for term in self.problem.terms)
        constants = 4 if a.scales else 2 * subtiles * self.arithmetic.folds_powers
        return accumulators + fragments + constants + 2 * subtiles // self._weights * terms

    # Shared memory holds the stages, their barriers, and each consumer's output buffers.

    @cached_property
    def _tile_bytes(self) -> tuple[int, int, int]:
        """What one stage holds of A, of A's metadata, and of B. A gate's A is both weights."""
        a_bits = self._weights * self.tile_m * self._stored_tile_k * self.problem.a.type.bits
        b_bits = self.arithmetic.b_parts * self.tile_n * self.tile_k * self.arithmetic.b_type.bits
        words = (self.tile_m + _METADATA_PADDING_ROWS) * self.tile_k // METADATA_WORD_K
        metadata_bytes = self._weights * round_up(2 * words, _BOX_ALIGNMENT)
        return a_bits // 8, metadata_bytes if self.instruction.sparse else 0, b_bits // 8

    @cached_property
    def _stage_bytes(self) -> int:
        a_bytes, metadata_bytes, b_bytes = self._tile_bytes
        has_adjustment = self.arithmetic.folds_powers or self.problem.a.has_zero_points
        scale_words = (
            self._weights * self.tile_m * (1 + has_adjustment) if self.problem.a.scales else 0
        )
        scale_words += round_up(self.tile_n, _WARP_THREADS) if self.problem.b.scales else 0
        last_bytes = metadata_bytes + 4 * scale_words * self.tile_k // self.interval_k
        last_bytes += 4 if self.instruction.sparse and self.batch_k else 0  # for keep_register
        return sum(round_up(each, _TILE_ALIGNMENT) for each in (a_bytes, b_bytes, last_bytes))

    @property
    def _narrow_chunk_n(self) -> int:
        return min(self.tile_n, 16 if self.problem.output_type.bits == 32 else 32)

    @cached_property
    def _chunk_n(self) -> int:
        """The width of what leaves an output buffer at once, and costs a barrier.

        A wide tile doubles it where the stages leave room.
        """
        wide = 2 * self._narrow_chunk_n
        fits = self._pipeline_bytes + 2 * self._round_bytes(wide) <= self._smem_budget
        return wide if self.tile_n >= _WIDE_TILE_N and fits else self._narrow_chunk_n

    def _round_bytes(self, chunk_n: int) -> int:
        """The size of one chunk for each consumer."""
        chunk = _WGMMA_M * chunk_n * self.problem.output_type.bits // 8
        return self.consumers * round_up(chunk, _TILE_ALIGNMENT)

    @property
    def _output_buffer_bytes(self) -> int:
        return self._round_bytes(self._chunk_n)

    @property
    def _output_is_aligned(self) -> bool:
        """Whether TMA can move its lines."""
        problem = self.problem
        lines = (problem.m,) if problem.output_m_major else (problem.n, self._chunk_n)
        return all(each * problem.output_type.bits % (8 * _TMA_ALIGNMENT) == 0 for each in lines)

    @property
    def _staged_term(self) -> int | None:
        """The term that comes through the stages, by TMA. Split accumulators need them instead."""
        problem = self.problem
        has_room = self._output_buffer_bytes <= sum(self._tile_bytes)
        if (
            self.tile_n < _WIDE_TILE_N
            or self.split_k > 1
            or not (has_room and self._output_is_aligned)
        ):
            return None
        if problem.ragged or problem.a.is_paired:
            return None
        for index, term in enumerate(problem.terms):
            if (
                term.varies_along_m
                and term.varies_along_n
                and term.type.bits == problem.output_type.bits
            ):
                return index
        return None

    @property
    def _smem_budget(self) -> int:
        """What the stages and output buffers may take. Split-K has one barrier."""
        return _SM_SMEM_BYTES // self.ctas_per_sm - _RESERVED_SMEM_BYTES - _BARRIER_BYTES

    @cached_property
    def stages(self) -> int:
        room = self._smem_budget - 2 * self._round_bytes(self._narrow_chunk_n)
        return min(_MAX_STAGES, room // (self._stage_bytes + _STAGE_BARRIER_BYTES))

    @property
    def _pipeline_bytes(self) -> int:
        return self.stages * (self._stage_bytes + _STAGE_BARRIER_BYTES)

    @property
    def _output_buffers(self) -> int:
        room = self._smem_budget - self._pipeline_bytes
        return min(_MAX_OUTPUT_BUFFERS, room // self._output_buffer_bytes)

    @property
    def smem_bytes(self) -> int:
        return (
            self._pipeline_bytes + self._output_buffers * self._output_buffer_bytes + _BARRIER_BYTES
        )

    @cached_property
    def _can_split(self) -> bool:
        """Whether a CTA's stages can take the other splits' sums of the chunks that it owns."""
        chunks = self.tile_m // _WGMMA_M * self.tile_n // self._chunk_n
        chunk_bytes = 4 * self._weights * _WGMMA_M * self._chunk_n
        splits = range(2, _MAX_CLUSTER_CTAS + 1)
        received = max(ceil_div(chunks, split_k) * (split_k - 1) for split_k in splits)
        return received * chunk_bytes <= self.stages * self._stage_bytes

    # Cost

    @property
    def resident_clusters(self) -> int:
        return _fitting_clusters(self.target.sms, self.ctas_per_sm, self.cluster_ctas)

    @property
    def _handicap(self) -> float:
        """The model is rough, so a larger cluster must win, and an unusual plan win clearly."""
        unusual = 1 if self.cluster_ctas in _USUAL_CLUSTER_CTAS else _CLEAR_WIN
        converts_twice = self.a_in_registers and self.tile_n < self._expected_n <= _NARROW_TILE_N
        return (_CLEAR_WIN if converts_twice else 1) * unusual * _TIE ** log2(self.cluster_ctas)

    @cached_property
    def _stage_cycles(self) -> float:
        """How long one stage occupies an SM: the busiest of tensor cores, smem and ALUs."""
        arithmetic = self.arithmetic
        a_bytes, metadata_bytes, _ = self._tile_bytes
        a_fragments = self._weights * self.tile_m // _WGMMA_M * self.tile_k // self.instruction.k
        wgmmas = a_fragments * arithmetic.products
        tensor = wgmmas * max(self.tile_n / 2, _MIN_WGMMA_CYCLES)

        a_reads = a_bytes * (1 if self.a_in_registers else arithmetic.products) + metadata_bytes
        b_reads = wgmmas * self.tile_n * (64 if self.instruction.sparse else 32)
        # Fills are charged to the same port as reads, which is the cautious reading of the chip.
        smem = (a_reads + b_reads + self._stage_bytes) / _SMEM_RATE

        alu = 0.0
        if self.a_in_registers:
            is_int4 = self.problem.a.type in (S4, U4) and not arithmetic.scales_codes
            conversion = _INT4_CONVERSION_CYCLES if is_int4 else _CONVERSION_CYCLES
            alu += a_fragments * arithmetic.a_parts * conversion
        if arithmetic.promotes:
            operations = self._weights * (2 if self.problem.b.scales else 1)
            alu += operations * self.tile_k // self.interval_k * self.tile_m * self.tile_n / 128
        return max(tensor, smem, alu, self._stage_bytes / _INTAKE_RATE)

    @property
    def cycles(self) -> float:
        problem, sms = self.problem, self.target.sms
        iterations = ceil_div(self.expected_k_iterations, self.split_k)
        cluster_tiles = self.expected_cluster_tiles
        ctas = cluster_tiles * self.cluster_ctas
        waves = ceil_div(cluster_tiles, self.resident_clusters)

        # One CTA alone is held back by latencies, and a full SM by throughput.
        stage = self._stage_cycles
        drains = 1 if self.arithmetic.scales_codes else self.tile_k // self.interval_k
        waits = drains * _INTERVAL_LATENCY
        lone_stage = max(stage, _MEMORY_LATENCY / (self.stages - 1), waits)
        side_by_side = _fitting_clusters(sms, 1, self.cluster_ctas)
        ctas_on_busiest_sm = ceil_div(cluster_tiles, side_by_side)
        compute = iterations * max(waves * lone_stage, ctas_on_busiest_sm * stage)

        values_bytes, metadata_bytes, b_bytes = self._tile_bytes
        a_bytes = values_bytes + metadata_bytes
        a_tiles, b_tiles = problem.m / self.tile_m, problem.n / self.tile_n
        cta_bytes = a_bytes * min(1, a_tiles) / self.cluster_n
        cta_bytes += b_bytes * min(1, b_tiles) / self.cluster_m
        l2 = ctas * iterations * cta_bytes / (_L2_RATE * sms)

        a_matrices = (
            problem.busy_groups if problem.ragged is Ragged.N else problem.matrices(problem.a)
        )
        iteration_bytes = a_matrices * a_tiles * a_bytes
        iteration_bytes += problem.matrices(problem.b) * b_tiles * b_bytes
        memory = self.k_iterations * iteration_bytes / (_MEMORY_RATE * sms)

        outputs = self.tile_m * min(self.tile_n, self._expected_n)
        epilogue = outputs / _OUTPUTS_PER_CYCLE / self.split_k
        if self.split_k > 1:
            epilogue += _CLUSTER_BARRIER_CYCLES + 4 * self._weights * outputs * (
                1 / _SMEM_RATE + 1 / _REMOTE_SMEM_RATE
            )
        fixed = 2 * _CLUSTER_BARRIER_CYCLES if self.cluster_ctas > 1 else 0
        if self.split_k > 1:
            fixed += (waves - 1) * _MEMORY_LATENCY  # Each wave starts with empty stages.
        elif self.ctas_per_sm > 1 and waves > 1:
            # Each CTA's products overlap with the other's epilogue.
            compute, waves = max(compute, ctas_on_busiest_sm * epilogue), 1
        return overlapped(compute, l2, memory, exposed=1 / 8) + waves * epilogue + fixed

    @property
    def xla_is_faster_because(self) -> str | None:
        problem = self.problem
        plain_f32 = all(
            operand.type == F32 and not operand.layout.blocked and not operand.scales
            for operand in (problem.a, problem.b)
        )
        if plain_f32 and problem.precision.allows_tf32 and self.arithmetic.products > 1:
            return "one tf32 product takes less tensor-core time than the kernel's three in bf16"
        return None

    # Source

    @property
    def includes(self) -> list[str]:
        return ["sm90/kernel.cuh"]

    @property
    def instruction_options(self) -> dict[str, bool]:
        return {
            "a_in_registers": self.a_in_registers,
            "a_transposed": self.a.layout is Layout.MN_MAJOR,
            "b_transposed": self.b.layout is Layout.MN_MAJOR,
        }

    def members(self) -> Members:
        a, b = self.a, self.b
        staged = self._staged_term
        residual = self.problem.output_type if staged is None else self.problem.terms[staged].type
        members: Members = {
            "kWeights": self._weights,
            "kIntervalK": self.interval_k,
            "kBatchK": self.batch_k,
            "kStages": self.stages,
            "kOutputBuffers": self._output_buffers,
            "kChunkN": self._chunk_n,
            "kStagesResidual": staged is not None,
            "kResidualTerm": staged or 0,
            "ResidualElement": residual.cpp,
            "kCanSplit": self._can_split and staged is None,
            "kConsumers": self.consumers,
            "kCtasPerSm": self.ctas_per_sm,
            "kProducerRegisters": self.producer_registers,
            "kConsumerRegisters": self.consumer_registers,
            "kAInRegisters": self.a_in_registers,
            "kAParts": self.arithmetic.a_parts,
            "kBParts": self.arithmetic.b_parts,
            "AElement": a.type.cpp,
            "ATile": f"{_SMEM_TILES[a.layout]}<{a.type.cpp}, kTileM, {self._stored_tile_k}>",
            "BTile": f"{_SMEM_TILES[b.layout]}<{b.type.cpp}, kTileN, kTileK>",
        }
        # The kernel asserts that these are the boxes that it expects.
        for name, tensor in self._tensor_maps().items():
            members[f"k{name}BoxBytes"] = tensor.box_columns * tensor.element_bytes
            members[f"k{name}BoxLines"] = tensor.box_lines
        return members

    # Launch

    @property
    def _ctas(self) -> int:
        # Split accumulators overwrite the stages, so such a cluster cannot go on to another tile.
        if self.split_k > 1:
            return self.cluster_tiles * self.cluster_ctas
        return min(self.cluster_tiles, self.resident_clusters) * self.cluster_ctas

    @property
    def summary(self) -> dict[str, str]:
        return {
            "instruction": self.instruction.name,
            "tile": f"{self.tile_m} weight rows x {self.tile_n} tokens x {self.tile_k} deep, "
            f"{self.stages} stages, clusters of {self.cluster_m} x {self.cluster_n} tiles, "
            f"split-K of {self.split_k}, {self._ctas} CTAs",
        }

    def launch(self) -> Launch:
        problem = self.problem
        a, metadata, b, output = self._tensor_maps().values()
        aligned, residual = self._output_is_aligned, TensorMap(None)
        if (index := self._staged_term) is not None:
            axes = zip(problem.batch, problem.terms[index].batch_strides, strict=True)
            matrices = prod(size for size, stride in axes if stride)
            residual = output._replace(buffer=f"term{index}", matrices=matrices)

        # At this width, a wave of clusters reads as many bytes of B as of A.
        a_bytes, metadata_bytes, b_bytes = self._tile_bytes
        ratio = (a_bytes + metadata_bytes) * self.cluster_m / (b_bytes * self.cluster_n)
        raster_width = max(1, round(sqrt(self.resident_clusters * ratio)))

        a_is_broadcast = problem.matrices(problem.a) < problem.batch_size
        a_is_read_once = self._expected_n <= self.tile_n * self.cluster_n and not a_is_broadcast
        weight_maps = {
            "values": a._replace(box_lines=a.box_lines // self.cluster_n),
            "metadata": metadata,
        }
        b_box_lines = b.box_lines // self.cluster_m
        if self.b.layout is Layout.K_MAJOR:
            # The second half of a multicast starts at a whole swizzle pattern.
            halved = round_up(ceil_div(problem.n, 2), 8)
            b_box_lines = min(b_box_lines, problem.n if self.cluster_m == 1 else halved)
        parameters: dict[str, Parameter] = {
            "weight_maps": [
                {name: _with_prefix(prefix, each) for name, each in weight_maps.items()}
                for prefix in ("", "up_")[: self._weights]
            ],
            "b_map": b._replace(box_lines=b_box_lines),
            # Where TMA cannot store the output, the kernel's threads do.
            "output_map": output if aligned else TensorMap(None),
            "residual_map": residual,
            "output": {"data": Pointer("output"), "aligned": int(aligned)},
            **self.common_parameters(raster_width),
            "a_is_read_once": int(a_is_read_once),
            "b_box_lines": b_box_lines,
            **self.scale_parameters(),
            "groups": self.group_parameter(),
        }
        grid = self._ctas, self.threads, self.cluster_ctas, self.smem_bytes
        return Launch(
            *grid, parameters, has_persistent_clusters=self.split_k == 1 < self.cluster_ctas
        )

    def _tensor_maps(self) -> dict[str, TensorMap]:
        """These have whole boxes, of which each CTA of a multicast pair loads half."""
        a, problem = self.a, self.problem
        output_shape, chunk = (problem.m, problem.n), (_WGMMA_M, self._chunk_n)
        if not problem.output_m_major:
            output_shape, chunk = output_shape[::-1], chunk[::-1]
        return {
            "A": self._blocked_map() if a.layout.blocked else self._dense_map("a", a, self.tile_m),
            "Metadata": self._metadata_map() if a.sparse else TensorMap(None),
            "B": self._dense_map("b", self.b, self.tile_n),
            "Output": _swizzled_map(
                "output", problem.output_type, problem.output_matrices, output_shape, chunk
            ),
        }

    def _dense_map(self, buffer: str, operand: Operand, tile_mn: int) -> TensorMap:
        shape, tile = (operand.k, operand.mn), (self.tile_k, tile_mn)
        if operand.layout is Layout.MN_MAJOR:
            shape, tile = shape[::-1], tile[::-1]
        matrices = self.problem.matrices(operand) * operand.parts
        return _swizzled_map(buffer, operand.type, matrices, shape, tile)

    def _blocked_map(self) -> TensorMap:
        """A line holds one block of every row. It counts 8-byte words, to fit many in a box."""
        a, word_bytes = self.a, 8
        block_bytes = block_values(a.type.bits) * a.type.bits // 8
        box_rows = min(self.tile_m, 64 if block_bytes > 16 else 128)
        return TensorMap(
            "a",
            word_bytes,
            columns=self.values_m * block_bytes // word_bytes,
            lines=ceil_div(a.k, a.block_k),
            matrices=self.problem.matrices(a),
            box_columns=box_rows * block_bytes // word_bytes,
            box_lines=self._a_blocks,
        )

    def _metadata_map(self) -> TensorMap:
        """It counts pairs of words, to fit a tile's rows into one side of a box."""
        a = self.a
        return TensorMap(
            "metadata",
            element_bytes=4,
            columns=a.mn // 2,
            lines=round_up(a.k, a.block_k) // METADATA_WORD_K,
            matrices=self.problem.matrices(a),
            box_columns=(self.tile_m + _METADATA_PADDING_ROWS) // 2,
            box_lines=self.tile_k // METADATA_WORD_K,
        )


@cache
def _fitting_clusters(sms: int, ctas_per_sm: int, cluster_ctas: int) -> int:
    """How many clusters are sure to be resident together.

    A cluster stays within one GPC, and those differ in size from chip to chip. So this counts on
    the worse of two chips: one with even GPCs, and one whose last GPC has lost SMs to the others.
    """
    tpcs = ceil_div(sms, 2)
    count = ceil_div(tpcs, _GPC_TPCS)
    even = [(tpcs + gpc) // count for gpc in reversed(range(count))]
    uneven = even.copy()
    for gpc in [gpc for gpc in range(count - 1) if even[gpc] < _GPC_TPCS][:3]:
        uneven[gpc] += 1
        uneven[-1] -= 1
    fitting = (
        sum(2 * gpc * ctas_per_sm // cluster_ctas for gpc in chip) for chip in (even, uneven)
    )
    return max(1, min(*fitting, sms * ctas_per_sm // cluster_ctas))


def _halvings(longest: int, shortest: int) -> list[int]:
    return [longest >> times for times in range((longest // shortest).bit_length())]


def _b_layout(problem: Problem, arithmetic: Arithmetic) -> Layout:
    wgmma_can_transpose = arithmetic.b_type.bits == 16
    stays_mn_major = problem.b.layout is Layout.MN_MAJOR and wgmma_can_transpose
    return Layout.MN_MAJOR if stays_mn_major else Layout.K_MAJOR


def _with_prefix(prefix: str, tensor: TensorMap) -> TensorMap:
    return tensor._replace(buffer=tensor.buffer and prefix + tensor.buffer)


def _swizzled_map(
    buffer: str, element: NumberType, matrices: int, shape: tuple[int, int], tile: tuple[int, int]
) -> TensorMap:
    """The map behind SwizzledPanels. `shape` and `tile` each give columns, and then lines."""
    (columns, lines), (tile_columns, tile_lines) = shape, tile
    element_bytes = ceil_div(element.bits, 8)
    line_bytes = min(tile_columns * element.bits // 8, _SWIZZLE_BYTES)
    return TensorMap(
        buffer,
        element_bytes,
        columns * element.bits // 8 // element_bytes,
        lines,
        matrices,
        box_columns=line_bytes // element_bytes,
        box_lines=tile_lines,
        swizzle_bytes=line_bytes if line_bytes > _TMA_ALIGNMENT else 0,
    )
