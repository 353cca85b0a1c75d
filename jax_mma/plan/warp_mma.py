"""The family of csrc/device/warp_mma, which takes any warp-level instruction of either vendor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple, Self

from jax_mma.isa.dtypes import BF16, E2M1, F16, NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.isa.tile import can_repeat, warp_tile
from jax_mma.plan.arithmetic import (
    MAX_INTERVAL_K,
    Arithmetic,
    choose_arithmetic,
    is_exact_in_bf16,
    with_scaled_codes,
)
from jax_mma.plan.config import GpuConfig, Members, check_sizes, overlapped
from jax_mma.plan.launch import Launch, Parameter, Pointer
from jax_mma.plan.problem import (
    METADATA_WORD_K,
    Layout,
    Operand,
    Precision,
    Problem,
    Ragged,
    Unsupported,
    ceil_div,
    round_up,
)

# Each (rows of A, tile_n) has the grids of warps that could share it, the preferred one first. A
# gate's two weights divide those rows, so its tile_m is half of them.
TILES = {
    (64, 64): ((2, 2), (1, 1), (2, 4)),
    (128, 8): ((4, 1),),
    (128, 16): ((4, 1), (8, 1)),
    (128, 32): ((4, 1), (8, 1)),
    (128, 64): ((2, 2), (4, 2), (2, 1)),
    (128, 128): ((2, 2), (4, 2)),
    (128, 256): ((2, 2), (2, 4)),
    (256, 64): ((4, 1),),
    (256, 128): ((2, 2), (4, 2)),
    (256, 256): ((2, 2), (4, 2)),
}
# Expanded to f32, two stages of 4-bit blocks would leave 64 KiB of smem no room for scales.
_LAST_RESORT = (64, 32, ((2, 2), (2, 1)))

_CONFIGS_PER_TILE = 3  # The first is wanted, and the others stand by in case it spills.
_SPLITS = (2, 3, 4, 6, 8, 12, 16)
_RASTER_WIDTH = 8
_MAX_LINE_BYTES = 2**23  # Offsets within two stages have 32 bits, and those have up to 512 lines.
_MAX_CTAS = 2**23  # HIP counts a grid's threads in 32 bits.
_MIN_SCALED_GROUP = 16  # Shorter ones would fill smem with their scales.
_MIN_CODES_PER_TABLE = 16  # For eight, a table takes as many instructions as it saves.
_SPARE_REGISTERS = 40  # for addresses, counters and a conversion's temporaries

# The cost model is coarse, and none of it is fitted. Rates are in bytes a cycle for each SM, and
# times in cycles.
_MEMORY_RATE = 10
_L2_RATE = 32
_INTAKE_RATE = 16  # from memory into one SM, however idle the others are
_SMEM_RATE = 128
_MEMORY_LATENCY = 1200
_EXPOSED_WAIT = 0.75  # of the latency that outlasts a stage's work; hits in L2 spare the rest
_SECOND_KERNEL_CYCLES = 6000  # to launch the one that adds up the splits
_MATRIX_UNITS = 4  # of an SM
_VECTOR_LANES = 64
_PRODUCTS_PER_CYCLE = 256  # of 16-bit values in one unit, where the catalog has no cycle count


class _Staging(NamedTuple):
    """An operand on its way from global memory to smem, where it has `parts` of type `element`."""

    stored: Operand
    element: NumberType
    parts: int

    @property
    def converts(self) -> bool:
        return self.stored.type != self.element.stored

    @property
    def is_plain_copy(self) -> bool:
        """Fragments of types of 16 bits or more can be read from smem transposed."""
        readable = self.stored.layout is not Layout.MN_MAJOR or self.stored.type.bits >= 16
        return readable and not self.converts and self.parts == 1

    @property
    def smallest_thread_tile(self) -> tuple[int, int]:
        """The rows, and the elements along K, of the least that can be read on its own."""
        stored = self.stored
        if stored.layout.blocked:
            return 1, stored.block_k
        if stored.layout is Layout.K_MAJOR:
            return 1, 128 // stored.type.bits
        # This makes loads of 4 bytes, or of 4 narrower values, and stores of 8 bytes.
        return min(ceil_div(32, stored.type.bits), 4), max(64 // self.element.bits, 2)


@dataclass(frozen=True, kw_only=True)
class WarpMmaConfig(GpuConfig):
    family = "warp_mma"
    kernel = "WarpMmaKernel"

    warps_m: int
    warps_n: int
    stages: int

    # Candidates

    @classmethod
    def candidates(
        cls, problem: Problem, target: Target, instructions: Sequence[Instruction], *, pinned: bool
    ) -> Iterator[tuple[float, Self]]:
        instructions = [each for each in instructions if each.family != "wgmma"]
        if not instructions:
            return
        arithmetic, instruction = _best_instruction(problem, target, instructions)
        untiled = cls(
            problem=problem,
            target=target,
            arithmetic=arithmetic,
            instruction=instruction,
            **dict.fromkeys(("tile_m", "tile_n", "tile_k", "warps_m", "warps_n", "stages"), 0),
        )
        check_sizes(problem)
        is_compressed = any(each.layout.blocked or each.scales for each in (problem.a, problem.b))
        if problem.ragged is Ragged.K and is_compressed:
            raise Unsupported("groups of tokens would cut through an operand's blocks or groups")
        if max(_line_bytes(untiled.a), _line_bytes(untiled.b)) >= _MAX_LINE_BYTES:
            raise Unsupported(f"the kernel takes no contiguous axis of {_MAX_LINE_BYTES} bytes")
        by_tile = [untiled._of_tile(*tile, grids) for tile, grids in TILES.items()]
        for configs in by_tile if any(by_tile) else [untiled._of_tile(*_LAST_RESORT)]:
            for split_k in (1, *_SPLITS):
                # A config that stands by never ranks above the one for which it stands by.
                cost = 0.0
                for config in configs:
                    if config._can_split(split_k, pinned):
                        split = replace(config, split_k=split_k)
                        cost = max(cost, split.cycles)
                        yield cost, split

    def _of_tile(self, rows_of_a: int, tile_n: int, grids: Sequence[tuple[int, int]]) -> list[Self]:
        """The most desirable first: few warps with large shares, and then deep stages."""
        tile_m, b_bits = rows_of_a // self._weights, self.staged_b.element.bits
        (a_rows, a_k), (_, b_k) = (each.smallest_thread_tile for each in self._stagings)
        # Lines under 64 bytes would waste half of each cache line, and spend too much on barriers.
        min_tile_k = max(self.instruction.k, 512 // b_bits, a_k, b_k)
        # A narrow tile waits for memory, so it keeps more in flight and leaves room for a second.
        narrow = tile_n <= 32
        longest_line_k = 8 * (256 if narrow else 128) // b_bits
        whole_smem = self.target.smem_bytes
        budgets = (whole_smem // 2, whole_smem) if narrow else (whole_smem,)
        stage_counts = (4, 3) if self._copies_asynchronously else (2,)
        fragment_m, fragment_n = self._fragment_shape

        # Only a wide tile may round the weight.
        arithmetic = with_scaled_codes(self.problem, self.arithmetic, tile_n * self._rounding_pays)

        found: dict[tuple[int, int, int], Self] = {}
        for warps_m, warps_n in grids:
            if tile_m % (warps_m * fragment_m) or tile_n % (warps_n * fragment_n):
                continue
            if warps_m * warps_n % self._weights:
                continue  # Each weight has its own warps to read it.
            # Where thread tiles are large, it takes a deeper stage to give every thread one.
            busy_k = warps_m * warps_n * self.target.warp_threads * a_rows * a_k // rows_of_a
            max_tile_k = max(min_tile_k, longest_line_k, busy_k)
            tile_ks = [k for k in (256, 128, 64, 32, 16, 8) if min_tile_k <= k <= max_tile_k]
            for budget, tile_k, stages in product(budgets, tile_ks, stage_counts):
                if (warps_m, warps_n, tile_k) in found:
                    continue
                config = replace(
                    self,
                    arithmetic=arithmetic,
                    tile_m=tile_m,
                    tile_n=tile_n,
                    tile_k=tile_k,
                    warps_m=warps_m,
                    warps_n=warps_n,
                    stages=stages,
                )
                fits = config.smem_bytes <= budget and config._may_fit_registers
                if fits and config._has_a_thread_for_each_scale:
                    found[warps_m, warps_n, tile_k] = config
        return list(found.values())[:_CONFIGS_PER_TILE]

    @property
    def _rounding_pays(self) -> bool:
        """In software it beats only the promotion of short groups, and takes no NaN codes."""
        a = self.problem.a
        return self.target.rounds_to_bf16 or (a.group_size <= 32 and a.type.bits < 8)

    @property
    def _has_a_thread_for_each_scale(self) -> bool:
        rows = self._rows_of_a if self.a.scales or self._adjusts_codes else 0
        return max(rows, self.tile_n if self.b.scales else 0) <= self.threads

    def _can_split(self, split_k: int, pinned: bool) -> bool:
        if split_k > 1 and self.problem.a.is_paired:
            return False  # XLA would need the partial sums of both weights.
        worthwhile = split_k == 1 or pinned or self.expected_cluster_tiles < 2 * self.target.sms
        legal = split_k <= self.k_iterations and self._launched_tiles * split_k < _MAX_CTAS
        return worthwhile and legal

    @property
    def choices(self) -> dict[str, Any]:
        return super().choices | {"warps_m": self.warps_m, "warps_n": self.warps_n}

    # Operands and output

    @cached_property
    def staged_a(self) -> _Staging:
        arithmetic = self.arithmetic
        ragged = None if self.problem.ragged is Ragged.N else self.problem.ragged
        return _staging(self.problem.a, arithmetic.a_type, arithmetic.a_parts, ragged)

    @cached_property
    def staged_b(self) -> _Staging:
        arithmetic, ragged = self.arithmetic, self.problem.ragged
        return _staging(self.problem.b, arithmetic.b_type, arithmetic.b_parts, ragged, by_xla=True)

    @property
    def a(self) -> Operand:
        return self.staged_a.stored

    @property
    def b(self) -> Operand:
        return self.staged_b.stored

    @property
    def _stagings(self) -> tuple[_Staging, _Staging]:
        return self.staged_a, self.staged_b

    @property
    def _weights(self) -> int:
        return 2 if self.problem.a.is_paired else 1

    @property
    def _rows_of_a(self) -> int:
        """In a stage. The main loop is that of a single weight with so many."""
        return self._weights * self.tile_m

    @property
    def _expands(self) -> bool:
        """Whether a sparse A gets its zeros back on its way to smem."""
        return self.a.sparse and not self.instruction.sparse

    @property
    def _adjusts_codes(self) -> bool:
        return self.arithmetic.folds_powers or self.a.has_zero_points

    @property
    def _looks_up_codes(self) -> bool:
        """Whether a thread scales fp4's eight magnitudes once for a group, and not each code."""
        a, target = self.a, self.target
        if not self.arithmetic.scales_codes or a.type != E2M1 or a.layout is Layout.MN_MAJOR:
            return False
        codes = self.interval_k // 2 if a.sparse else self.interval_k
        return target.vendor == "amd" and not target.widens_fp4 and codes >= _MIN_CODES_PER_TABLE

    @cached_property
    def _copies_asynchronously(self) -> bool:
        has_mn_major = Layout.MN_MAJOR in (self.a.layout, self.b.layout)
        return (
            self.target.is_nvidia_from(80)
            and all(each.is_plain_copy for each in self._stagings)
            and not (self._expands or self.a.scales)
            and not (self.instruction.family == "wmma" and has_mn_major)
        )

    @property
    def partial_outputs(self) -> int:
        return self.split_k

    @property
    def kernel_problem(self) -> Problem:
        if self.split_k == 1:
            return self.problem
        # Without their scales, the partial sums of codes could overflow.
        if self.folds_terms:
            return self.problem.with_only_scales()
        return self.problem.without_epilogue()

    # The main loop

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def threads(self) -> int:
        return self.warps * self.target.warp_threads

    @property
    def _fragment_shape(self) -> tuple[int, int]:
        shaped = self.instruction if self._is_opaque else warp_tile(self.instruction)
        return shaped.m, shaped.n

    @property
    def _is_opaque(self) -> bool:
        """wmma does not say which lane holds which element."""
        return self.instruction.family == "wmma"

    @property
    def interval_k(self) -> int:
        if self.arithmetic.mma_scales:
            return self.instruction.scale_k
        if self.arithmetic.scales_codes:
            return gcd(self.tile_k, self.a.group_size)
        if not self.arithmetic.promotes:
            return self.tile_k
        interval_k = gcd(MAX_INTERVAL_K, self.a.group_size or self._min_iteration_k)
        # Only two stages have bounds checks, so a longer interval must divide K.
        divides_k = self.problem.k % interval_k == 0 and self.problem.ragged is not Ragged.K
        return interval_k if divides_k else gcd(interval_k, 2 * self.tile_k)

    @property
    def iteration_k(self) -> int:
        return max(self._min_iteration_k, self.interval_k)

    @property
    def _min_iteration_k(self) -> int:
        """With both stages in one iteration, addresses are constants. NVRTC would spill."""
        return self.tile_k * (2 if self.target.vendor == "amd" else 1)

    @property
    def _repeats(self) -> int:
        """How many instructions one load of a fragment feeds, so that loads are 16 bytes wide."""
        instruction = self.instruction
        bits = instruction.a_type.bits
        uses_ldmatrix = instruction.family == "mma" and instruction.blocks == 1 and bits <= 32
        mn_major = any(map(self._is_mn_major_in_smem, self._stagings))
        if self._is_opaque or uses_ldmatrix or mn_major or not can_repeat(instruction):
            return 1
        if self.arithmetic.mma_scales:
            return 1  # Scales belong to places along K, so those cannot be permuted.
        repeats = ceil_div(128, warp_tile(instruction).a.values * bits)
        if instruction.sparse:
            repeats = min(repeats, instruction.index_sets)
        depth = min(self.tile_k, self.interval_k) if self.arithmetic.promotes else self.tile_k
        return min(repeats, depth // instruction.k)

    def _thread_tile(self, staging: _Staging, tile_mn: int) -> tuple[int, int]:
        """The rows, and the elements along K, that a thread stages at once.

        Loads of an MN-major operand have up to 16 bytes, as far as that leaves every thread some.
        """
        rows, k = staging.smallest_thread_tile
        if staging.stored.layout is Layout.MN_MAJOR:
            for_each_thread = tile_mn * self.tile_k // (k * self.threads)
            rows = max(rows, min(for_each_thread, 128 // staging.stored.type.bits, tile_mn))
        elif staging.stored.sparse and staging.stored.type.bits == 4 and staging.converts:
            # Two threads share the conversion of a block, where one would otherwise be idle.
            k //= 2 if tile_mn * self.tile_k < k * self.threads else 1
        return rows, k

    def _thread_tiles(self, staging: _Staging, tile_mn: int) -> int:
        """How many of them the busiest thread has in a stage."""
        in_stage = tile_mn * self.tile_k // prod(self._thread_tile(staging, tile_mn))
        return ceil_div(in_stage, self.threads)

    # Shared memory

    @property
    def _stored_tile_k(self) -> int:
        return self.tile_k // 2 if self.instruction.sparse else self.tile_k

    def _is_mn_major_in_smem(self, staging: _Staging) -> bool:
        return staging.stored.layout is Layout.MN_MAJOR and self._copies_asynchronously

    def _line_padding(self, staging: _Staging) -> int:
        bits = staging.element.bits
        if self.instruction.family == "mfma" and bits != 6:
            # CDNA serves lanes in scattered groups, which a swizzle separates more cheaply.
            return 0
        # Lines an odd multiple of 16 bytes apart spread eight lanes' reads over 32 banks. Scalar
        # reads down an MN-major tile, and wmma's alignment, each want twice that.
        return 32 if self._is_opaque or (self._is_mn_major_in_smem(staging) and bits > 16) else 16

    def _smem_tile_bytes(self, staging: _Staging, tile_mn: int, tile_k: int) -> int:
        mn_major = self._is_mn_major_in_smem(staging)
        lines, columns = (tile_k, tile_mn) if mn_major else (tile_mn, tile_k)
        line_bytes = columns * staging.element.bits // 8 + self._line_padding(staging)
        return staging.parts * lines * line_bytes

    @cached_property
    def _stage_bytes(self) -> int:
        total = self._smem_tile_bytes(self.staged_a, self._rows_of_a, self._stored_tile_k)
        total += self._smem_tile_bytes(self.staged_b, self.tile_n, self.tile_k)
        if self.instruction.sparse:
            total += self.tile_k // METADATA_WORD_K * (2 * self._rows_of_a + 32)
        scale_arrays = bool(self.a.scales) + bool(self.b.scales) + self._adjusts_codes
        return total + scale_arrays * self._scale_intervals(self.tile_k) * self.threads * 4

    def _scale_intervals(self, k: int) -> int:
        """How many scales a row has in smem for a stretch of K."""
        return ceil_div(k, self.interval_k) if self.a.scales else 1

    @property
    def _scale_sharers(self) -> int:
        """Where there are threads to spare, so many divide the loading of a row's scales."""
        if self.target.vendor != "amd" or not self.arithmetic.scales_codes:
            return 1
        return min(self.threads // self._rows_of_a, self._scale_intervals(self.tile_k))

    @property
    def smem_bytes(self) -> int:
        """After the main loop, each warp's output passes through the same memory in strips."""
        fragment_m, fragment_n = self._fragment_shape
        lines, columns = fragment_m, self.tile_n // self.warps_n
        if self.problem.output_m_major:
            lines, columns = fragment_n, self.tile_m // self.warps_m
        line_bytes = columns * self.accumulator_type.bits // 8
        line_bytes = round_up(line_bytes, 32) + 32 if self._is_opaque else line_bytes + 16
        return max(self.stages * self._stage_bytes, self.warps * self._weights * lines * line_bytes)

    # Registers

    @property
    def _thread_outputs(self) -> int:
        return self._rows_of_a * self.tile_n // self.threads

    @property
    def _fragment_bytes(self) -> int:
        """What one warp reads of a stage, for one product of parts."""
        a_rows = self._rows_of_a // self.warps_m
        a_bits = a_rows * self._stored_tile_k * self.instruction.a_type.bits
        b_bits = self.tile_n // self.warps_n * self.tile_k * self.instruction.b_type.bits
        return (a_bits + b_bits) // 8

    @property
    def _may_fit_registers(self) -> bool:
        """Counts what a thread holds at once. Only the compiler knows if the rest fits too."""
        instruction, arithmetic = self.instruction, self.arithmetic
        # Pairs of f16 accumulators are unpacked at the end.
        accumulators = self._thread_outputs * max(instruction.c_type.bits, 32) // 32
        if arithmetic.max_order > 0:
            accumulators *= 2  # The correction terms have their own.

        loaded_bytes = self._fragment_bytes * self._repeats * instruction.k // self.tile_k
        loaded_bytes *= max(arithmetic.a_parts, arithmetic.b_parts)
        others = _SPARE_REGISTERS + loaded_bytes // (4 * self.target.warp_threads)
        if arithmetic.promotes:
            others += self._thread_outputs
        if not self._copies_asynchronously:
            others += self._staging_registers(self.staged_a, self._rows_of_a)
            others += self._staging_registers(self.staged_b, self.tile_n)
        if row_words := self._adjusts_codes + arithmetic.scales_codes:
            rows, k = self._thread_tile(self.staged_a, self._rows_of_a)
            thread_tiles = self._thread_tiles(self.staged_a, self._rows_of_a)
            others += row_words * thread_tiles * rows * self._scale_intervals(k)

        two_files = self.target.name == "gfx908"  # one for accumulators, and one for the rest
        if instruction.family != "mfma" or self.warps > 4:
            if two_files:
                return accumulators < 128 and others <= 128
            return accumulators + others < 240
        # With one wave on each SIMD, CDNA has 256 more registers, on which only matrix instructions
        # compute. Only the sparse ones work in place, and promotion has to copy each one out.
        max_accumulators = 64 if arithmetic.promotes else 256 if instruction.sparse else 192
        max_others = 256 if two_files else max(256, 448 - accumulators)
        return accumulators <= max_accumulators and others <= max_others

    def _staging_registers(self, staging: _Staging, tile_mn: int) -> int:
        """For the thread tiles on their way to smem, their addresses, and one converted row."""
        rows, k = self._thread_tile(staging, tile_mn)
        held = self._thread_tiles(staging, tile_mn) * (staging.stored.nbytes(rows, k) // 4 + 2)
        expands = staging.stored.sparse and self._expands
        converted = staging.parts * k * staging.element.bits // 32
        return held + (2 * converted if expands else converted if staging.converts else 0)

    # Cost

    @property
    def cycles(self) -> float:
        problem, sms = self.problem, self.target.sms
        ctas = self.expected_cluster_tiles * self.split_k
        iterations = ceil_div(self.expected_k_iterations, self.split_k)
        stages = iterations * self.iteration_k // self.tile_k
        resident = sms * min(4, self.target.smem_bytes // self.smem_bytes)

        # One CTA alone is held back by latencies, and a full SM by throughput.
        stage = self._stage_cycles
        wait = max(0, _MEMORY_LATENCY / (self.stages - 1) - stage)
        lone_stage = stage + _EXPOSED_WAIT * wait
        compute = stages * max(ceil_div(ctas, resident) * lone_stage, ceil_div(ctas, sms) * stage)

        loaded = self.a.nbytes(self._rows_of_a, self.tile_k)
        loaded += self.b.nbytes(self.tile_n, self.tile_k)
        l2 = ceil_div(ctas, sms) * stages * loaded / _L2_RATE  # of the busiest SM
        matrices = problem.busy_groups if problem.ragged is Ragged.N else problem.matrices(self.a)
        operand_bytes = self.a.nbytes(self._weights * matrices * problem.m, problem.k)
        operand_bytes += self.b.nbytes(problem.matrices(self.b) * problem.n, problem.k)
        memory = operand_bytes / min(_MEMORY_RATE * sms, _INTAKE_RATE * ctas)

        reduction = 0.0
        if self.split_k > 1:
            partial_bytes = 4 * self.split_k * problem.output_matrices * problem.m * problem.n
            reduction = _SECOND_KERNEL_CYCLES + 2 * partial_bytes / (_MEMORY_RATE * sms)
        return overlapped(compute, l2, memory, exposed=1 / 8) + reduction

    @property
    def _stage_cycles(self) -> float:
        """How long one stage occupies an SM's matrix units, smem and vector units."""
        instruction, products = self.instruction, self.arithmetic.products
        work = products * self._rows_of_a * self.tile_n * self.tile_k
        stored_bits = instruction.a_type.bits * instruction.stored_k / instruction.k
        rate = instruction.rate or _PRODUCTS_PER_CYCLE * 16 / stored_bits
        matrix = work / rate / min(self.warps, _MATRIX_UNITS)
        smem = (self._stage_bytes + products * self.warps * self._fragment_bytes) / _SMEM_RATE

        # This is roughly how many instructions a thread spends on conversion and promotion.
        a, rows = self.staged_a, self._rows_of_a
        values = self._thread_tiles(a, rows) * prod(self._thread_tile(a, rows))
        values //= 2 if self.a.sparse else 1
        for_each_value = (3.0 * a.parts if a.converts else 0) + (4 if self._expands else 0)
        if self.arithmetic.scales_codes and not self.target.rounds_to_bf16:
            for_each_value += 2 if is_exact_in_bf16(self.a) else 4  # It goes through f32.
        vector = values * for_each_value
        if self.arithmetic.promotes:
            # A sum may need B's factor or a conversion too, and a sparse MMA cannot start from 0.
            converts = instruction.c_type.integer != self.accumulator_type.integer
            operations = 1.5 + bool(self.b.scales) + converts + instruction.sparse / 2
            vector += operations * self._thread_outputs * self.tile_k / self.interval_k
        return overlapped(matrix, smem, vector * self.threads / _VECTOR_LANES, exposed=1 / 4)

    # Source

    @property
    def _pipeline(self) -> str:
        return "async" if self._copies_asynchronously else "register"

    @property
    def includes(self) -> list[str]:
        table = ["warp_mma/scaled_fp4_table.cuh"] if self._looks_up_codes else []
        return ["warp_mma/kernel.cuh", f"warp_mma/{self._pipeline}_pipeline.cuh", *table]

    @property
    def instruction_options(self) -> dict[str, bool]:
        return {"with_scales": self.arithmetic.mma_scales}

    def members(self) -> Members:
        return {
            "kRoundsCodes": self.arithmetic.scales_codes and not is_exact_in_bf16(self.a),
            "kMmaScales": self.arithmetic.mma_scales,
            "kScaleSharers": self._scale_sharers,
            "kIntervalK": self.interval_k,
            "kIterationK": self.iteration_k,
            "kStages": self.stages,
            "kWarpsM": self.warps_m,
            "kWarpsN": self.warps_n,
            "kCtasPerSm": 1,
            "kProducts": self.arithmetic.products,
            "kChiplets": self.target.chiplets,
            "A": self._operand_members(self.staged_a, self._rows_of_a, self._stored_tile_k),
            "B": self._operand_members(self.staged_b, self.tile_n, self.tile_k),
            "Fragments": self._fragment_members(),
            "CodeTable": "ScaledFp4Table<Config>" if self._looks_up_codes else "NoCodeTable",
            "Pipeline": f"{self._pipeline.title()}Pipeline<Config>",
        }

    def _operand_members(self, staging: _Staging, tile_mn: int, tile_k: int) -> Members:
        thread_tile_mn, thread_tile_k = self._thread_tile(staging, tile_mn)
        mn_major = str(self._is_mn_major_in_smem(staging)).lower()
        padding = self._line_padding(staging)
        return {
            "kThreadTileMn": thread_tile_mn,
            "kThreadTileK": thread_tile_k,
            "Stored": staging.stored.type.cpp,
            "Element": staging.element.cpp,
            "Tile": f"SmemTile<Element, {tile_mn}, {tile_k}, {mn_major}, {padding}>",
            "kLayout": staging.stored.layout,
            "kTileMn": tile_mn,
            "kMatrices": 2 if staging.stored.is_paired else 1,
            "kParts": staging.parts,
            "kExpands": staging.stored.sparse and self._expands,
        }

    def _fragment_members(self) -> Members:
        instruction = self.instruction
        fragment_m, fragment_n = self._fragment_shape
        members: Members = {
            "kM": fragment_m,
            "kN": fragment_n,
            "kK": instruction.k * self._repeats,
            "kRepeats": self._repeats,
            "kPasses": instruction.blocks if instruction.family == "mfma" else 1,
        }
        if self._is_opaque:
            return members
        tile = warp_tile(instruction, self._repeats)
        layouts = {"A": tile.a, "B": tile.b, "C": tile.c, "Index": tile.index}
        return members | {name: layout for name, layout in layouts.items() if layout}

    # Launch

    @property
    def summary(self) -> dict[str, str]:
        pipeline = "cp.async" if self._copies_asynchronously else "register"
        expansion = ", the sparse operand expanded tile by tile" if self._expands else ""
        rows = f"2 x {self.tile_m}" if self.problem.a.is_paired else self.tile_m
        return {
            "instruction": self.instruction.name,
            "tile": f"{rows} weight rows x {self.tile_n} tokens x {self.tile_k} deep, "
            f"{self.warps} warps, {self.stages} {pipeline} stages, split-K of {self.split_k}, "
            f"{self._launched_tiles * self.split_k} CTAs{expansion}",
        }

    @property
    def _launched_tiles(self) -> int:
        """Along a ragged N, one more column's CTAs clear the results of tokens without a group."""
        along_m, _ = self.cluster_grid
        return self.cluster_tiles + (along_m if self.problem.ragged is Ragged.N else 0)

    def launch(self) -> Launch:
        is_paired = self.problem.a.is_paired
        parameters: dict[str, Parameter] = {
            "a": _operand_arrays("a", self.a, self.values_m),
            "b": _operand_arrays("b", self.b, self.b.mn),
            "output": Pointer("output"),
            **self.common_parameters(_RASTER_WIDTH),
            "output_matrices": self.problem.output_matrices,
            **self.scale_parameters(),
            "up_values": Pointer("up_a" if is_paired else None),
            "up_metadata": Pointer("up_metadata" if is_paired and self.a.sparse else None),
            "groups": self.group_parameter(),
        }
        ctas = self._launched_tiles * self.split_k
        return Launch(ctas, self.threads, 1, self.smem_bytes, parameters)


def preference(instruction: Instruction) -> tuple[float, ...]:
    """Sorts the best first: the fastest, then with a known layout, one block, 16 rows, and deep."""
    return (
        -instruction.rate,
        instruction.family == "wmma",
        instruction.blocks,
        abs(instruction.m - 16),
        -instruction.k,
        -instruction.c_type.bits,
    )


def _best_instruction(
    problem: Problem, target: Target, instructions: Sequence[Instruction]
) -> tuple[Arithmetic, Instruction]:
    # Two narrow operands never get f16 accumulators, since their integer sums must be exact.
    has_wide_operand = max(problem.a.type.bits, problem.b.type.bits) > 8
    wants_f16_sums = problem.precision is Precision.F16_SUMS and has_wide_operand

    def is_legal(each: Instruction) -> bool:
        has_whole_bytes = min(each.a_type.bits, each.b_type.bits) >= 8
        if problem.ragged is Ragged.K and not has_whole_bytes:
            return False  # They need K-major operands, where a group could start inside a byte.
        return each.sparse == problem.a.sparse or (has_whole_bytes and not each.sparse)

    def is_advisable(each: Instruction) -> bool:
        # Operands of under 8 bits would need a pass to be transposed.
        has_mn_major = Layout.MN_MAJOR in (problem.a.layout, problem.b.layout)
        if min(each.a_type.bits, each.b_type.bits) < 8 and has_mn_major:
            return False
        return each.c_type.bits >= 32 or (each.c_type == F16 and wants_f16_sums)

    # Where every tile scales the codes, an instruction may span several groups.
    scales = problem.a.scales
    always_scales_codes = with_scaled_codes(problem, Arithmetic(BF16, BF16), tile_n=0).scales_codes
    if scales and always_scales_codes and scales.group_size % _MIN_SCALED_GROUP == 0:
        long_groups = scales._replace(group_size=MAX_INTERVAL_K)
        problem = replace(problem, a=replace(problem.a, scales=long_groups))

    usable = list(filter(is_legal, instructions))
    if not usable:
        raise Unsupported("dense instructions for 6 and 4 bits take no sparse operand or ragged K")
    # Where a pin has left nothing advisable, the caller knows best.
    usable = list(filter(is_advisable, usable)) or usable
    dense = [each for each in usable if not each.sparse]
    try:
        arithmetic, fitting = choose_arithmetic(
            problem, target, [each for each in usable if each.sparse]
        )
    except Unsupported:
        if not dense:
            raise
        arithmetic, fitting = choose_arithmetic(problem, target, dense)

    best = min(fitting, key=lambda each: (wants_f16_sums and each.c_type != F16, preference(each)))
    if best.family == "wmma" and arithmetic.promotes:
        raise Unsupported(
            "wmma does not say which row a value belongs to, so it cannot apply group scales"
        )
    return arithmetic, best


@lru_cache(maxsize=64)
def _staging(
    operand: Operand,
    element: NumberType,
    parts: int,
    ragged: Ragged | None,
    *,
    by_xla: bool = False,
) -> _Staging:
    """With `by_xla`, a pass converts the operand once, where each tile along M would do so again.

    XLA can often fuse that pass with whatever computes the operand.
    """
    if by_xla and operand.type != element.stored:
        operand = replace(operand, type=element.stored, layout=Layout.K_MAJOR, parts=parts)
    elif element.bits < 8 and operand.layout is Layout.MN_MAJOR:
        operand = replace(operand, layout=Layout.K_MAJOR)
    # A group may start at any token, so the tokens must not be the contiguous axis.
    if ragged and not operand.layout.blocked:
        layout = Layout.MN_MAJOR if ragged is Ragged.K else Layout.K_MAJOR
        operand = replace(operand, layout=layout)
    return _Staging(operand.aligned(), element, parts)


def _line_bytes(operand: Operand) -> int:
    columns = operand.k if operand.layout is Layout.K_MAJOR else operand.mn
    return columns * operand.type.bits // 8


def _operand_arrays(buffer: str, operand: Operand, value_rows: int) -> Parameter:
    k = round_up(operand.k, operand.block_k) if operand.layout.blocked else operand.k
    metadata = Pointer("metadata" if operand.sparse else None)
    return {
        "values": {"data": Pointer(buffer), "mn": value_rows, "k": k},
        "metadata": {"data": metadata, "mn": operand.mn, "k": k},
    }
