"""The compile-time choices of csrc/device/kernels/tiled.cuh, and the resources that they need."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd

from jax_mma.isa.dtypes import NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import TARGETS, Target
from jax_mma.isa.tile import can_repeat, warp_tile
from jax_mma.plan.arithmetic import MOST_PROMOTED_DEPTH, Arithmetic
from jax_mma.plan.problem import INDEX_WORD_DEPTH, Layout, block_values, ceil_div, round_up
from jax_mma.plan.roles import Output

# Weight rows by tokens, each with the grids of warps that could share it, the preferred one first.
TILES = {
    (128, 8): ((4, 1),),
    (128, 16): ((4, 1), (8, 1)),
    (128, 32): ((4, 1), (8, 1)),
    (64, 64): ((2, 2), (1, 1), (2, 4)),
    (128, 64): ((2, 2), (4, 2), (2, 1)),
    (128, 128): ((2, 2), (4, 2)),
    (256, 128): ((2, 2), (4, 2)),
    (256, 256): ((4, 2), (2, 2)),
}

_MOST_STAGES = 4
# For addresses, counters and a conversion's temporaries. The tests check the default plans.
_SPARE_REGISTERS = 40
_EXPANSION_REGISTERS = 24


@dataclass(frozen=True)
class Source:
    """An operand in global memory, and what it becomes in shared memory."""

    stored: NumberType
    layout: Layout
    element: NumberType
    parts: int

    @property
    def piece(self) -> tuple[int, int]:
        """The positions and the depth of the smallest part that can be read on its own."""
        if self.layout.blocked:
            return 1, block_values(self.stored.bits) * (2 if self.layout is Layout.SPARSE else 1)
        if self.layout is Layout.TRANSPOSED:
            return max(32 // self.stored.bits, 1), max(
                64 // self.element.bits, 2
            )  # 4 bytes in, 8 out
        return 1, 128 // self.stored.bits

    @property
    def is_ready(self) -> bool:
        """Whether a plain copy serves. Fragments of wide types can be read transposed."""
        readable = self.layout is not Layout.TRANSPOSED or self.stored.bits >= 16
        return readable and self.stored == self.element.stored

    def stored_bytes(self, extent: int, depth: int) -> int:
        bits = self.stored.bits / 2 + 1 if self.layout is Layout.SPARSE else self.stored.bits
        return int(extent * depth * bits) // 8


@dataclass(frozen=True)
class Product:
    """All of a config that follows from the problem and not from the tile."""

    target_name: str
    instruction: Instruction
    weight: Source
    tokens: Source
    arithmetic: Arithmetic
    scale_type: NumberType
    group_depth: int
    output: Output

    @property
    def target(self) -> Target:
        return TARGETS[self.target_name]

    @property
    def expands(self) -> bool:
        return self.weight.layout is Layout.SPARSE and not self.instruction.sparse

    @cached_property
    def copies_asynchronously(self) -> bool:
        sources = (self.weight, self.tokens)
        wmma_transposes = self.instruction.family == "wmma" and any(
            each.layout is Layout.TRANSPOSED for each in sources
        )
        plain = all(each.is_ready for each in sources) and not (self.expands or self.group_depth)
        return self.target.is_nvidia_from(80) and plain and not wmma_transposes

    @cached_property
    def fragment_shape(self) -> tuple[int, int]:
        if self.instruction.family == "wmma":
            return self.instruction.m, self.instruction.n
        tile = warp_tile(self.instruction)
        return tile.m, tile.n

    @property
    def sum_type(self) -> NumberType:
        return self.arithmetic.promoted_type or self.instruction.c_type


@dataclass(frozen=True)
class SharedTile:
    """The arguments of PaddedTile."""

    element: NumberType
    extent: int
    depth: int
    transposed: bool
    padding: int

    @property
    def bytes(self) -> int:
        lines, columns = (self.depth, self.extent) if self.transposed else (self.extent, self.depth)
        return lines * (columns * self.element.bits // 8 + self.padding)


@dataclass(frozen=True)
class TiledConfig:
    product: Product
    rows: int
    tokens: int
    depth: int
    row_warps: int
    token_warps: int
    stages: int

    @property
    def instruction(self) -> Instruction:
        return self.product.instruction

    @property
    def warps(self) -> int:
        return self.row_warps * self.token_warps

    @property
    def threads(self) -> int:
        return self.warps * self.product.target.warp_threads

    @property
    def round_depth(self) -> int:
        if self.product.arithmetic.promoted_type is None:
            return self.depth
        return gcd(self.depth, MOST_PROMOTED_DEPTH, self.product.group_depth)

    @cached_property
    def repeats(self) -> int:
        """How many instructions one load of a fragment feeds, so that loads are 16 bytes wide."""
        row = self.instruction
        uses_ldmatrix = row.family == "mma" and row.blocks == 1 and row.a_type.bits <= 32
        if (
            row.family == "wmma"
            or uses_ldmatrix
            or self.weight_tile.transposed
            or self.token_tile.transposed
            or not can_repeat(row)
        ):
            return 1
        wide = ceil_div(128, warp_tile(row).a.values * row.a_type.bits)
        return min(wide, self.round_depth // row.k, row.index_sets if row.sparse else wide)

    @cached_property
    def weight_tile(self) -> SharedTile:
        depth = self.depth // 2 if self.instruction.sparse else self.depth
        return self._tile(self.product.weight, self.rows, depth)

    @cached_property
    def token_tile(self) -> SharedTile:
        return self._tile(self.product.tokens, self.tokens, self.depth)

    @cached_property
    def stage_bytes(self) -> int:
        product = self.product
        total = (
            product.weight.parts * self.weight_tile.bytes
            + product.tokens.parts * self.token_tile.bytes
        )
        if self.instruction.sparse:
            total += self.depth // INDEX_WORD_DEPTH * (2 * self.rows + 32)
        if product.group_depth:
            total += self.depth // self.round_depth * self.rows * 4
        return total

    @cached_property
    def loaded_bytes(self) -> int:
        """From global memory, for one stage."""
        weight = self.product.weight.stored_bytes(self.rows, self.depth)
        return weight + self.product.tokens.stored_bytes(self.tokens, self.depth)

    @cached_property
    def shared_bytes(self) -> int:
        m, n = self.product.fragment_shape
        rows, tokens = self.rows // self.row_warps, self.tokens // self.token_warps
        lines, columns = (n, rows) if self.product.output.rows_contiguous else (m, tokens)
        line_bytes = columns * self.product.sum_type.bits // 8
        line_bytes = (
            round_up(line_bytes, 32) + 32 if self.instruction.family == "wmma" else line_bytes + 16
        )
        return max(self.stages * self.stage_bytes, self.warps * lines * line_bytes)

    @cached_property
    def fragment_bytes(self) -> int:
        """What one warp reads of a stage for one product of parts."""
        row = self.instruction
        a_bits = self.rows // self.row_warps * self.weight_tile.depth * row.a_type.bits
        b_bits = self.tokens // self.token_warps * self.depth * row.b_type.bits
        return (a_bits + b_bits) // 8

    @property
    def fits_registers(self) -> bool:
        product, row = self.product, self.instruction
        lanes = product.target.warp_threads
        values = self.rows * self.tokens // self.threads
        accumulators = values * max(row.c_type.bits, 32) // 32  # f16 pairs are unpacked at the end

        # Compilers repack the operands of the old 8-row shapes and of 6-bit types, and wmma's f16
        # fragments hold each element twice.
        widths = (row.a_type.bits, row.b_type.bits)
        repacked = 6 in widths or (row.family == "mma" and row.m == 8 and max(widths) <= 16)
        copies = 2 if repacked or row.family == "wmma" else 1
        copies *= max(product.weight.parts, product.tokens.parts)  # compilers load them together
        others = copies * self.fragment_bytes * self.repeats * row.k // self.depth // (4 * lanes)
        others += _SPARE_REGISTERS * (1 + repacked)
        if product.arithmetic.promoted_type:
            # NVIDIA's compiler starts a stage's next round before it has promoted the last.
            rounds = self.depth > self.round_depth or product.arithmetic.products > 1
            others += values * (2 if rounds and product.target.vendor == "nvidia" else 1)
        if not product.copies_asynchronously:
            others += sum(
                map(
                    self._held_registers, (product.weight, product.tokens), (self.rows, self.tokens)
                )
            )
        # CDNA has 256 more registers for accumulators, if each SIMD runs only one wave.
        if row.family == "mfma" and self.warps <= 4:
            return accumulators <= 256 and others <= 256
        return accumulators + others <= 240

    def unit(self, source: Source, extent: int) -> tuple[int, int]:
        """The positions and the depth that a thread stages at once.

        A transposed unit has loads of up to 16 bytes, as far as that leaves every thread one.
        """
        positions, depth = source.piece
        if source.layout is Layout.TRANSPOSED:
            for_each_thread = extent * self.depth // (depth * self.threads)
            positions = max(positions, min(for_each_thread, 128 // source.stored.bits, extent))
        return positions, depth

    def _held_registers(self, source: Source, extent: int) -> int:
        """For the units on their way to shared memory, an address for each, and one converted."""
        positions, depth = self.unit(source, extent)
        units = ceil_div(extent * self.depth // (positions * depth), self.threads)
        held = units * (source.stored_bytes(positions, depth) // 4 + 2)
        expands = source.layout is Layout.SPARSE and self.product.expands
        if source.stored == source.element.stored and not expands:
            return held
        converted = source.parts * depth * source.element.bits // 32
        return held + converted + (converted + _EXPANSION_REGISTERS) * expands

    def _tile(self, source: Source, extent: int, depth: int) -> SharedTile:
        product = self.product
        transposed = source.layout is Layout.TRANSPOSED and product.copies_asynchronously
        # Lines an odd multiple of 16 bytes apart spread eight lanes' reads over 32 banks. gfx950's
        # 64 banks, scalar reads down a transposed tile, and wmma's alignment each want twice that.
        wide = product.target_name == "gfx950" or self.instruction.family == "wmma"
        padding = 32 if wide or (transposed and source.element.bits > 16) else 16
        return SharedTile(source.element, extent, depth, transposed, padding)


@lru_cache(maxsize=1024)
def configs_for(product: Product) -> tuple[TiledConfig, ...]:
    """The best config of each tile that the product fits."""
    best = (next(_legal_configs(product, *tile), None) for tile in TILES)
    return tuple(config for config in best if config)


def _legal_configs(product: Product, rows: int, tokens: int) -> Iterator[TiledConfig]:
    """The most desirable first: few warps with large shares, and then deep stages."""
    m, n = product.fragment_shape
    sources = (product.weight, product.tokens)
    # Lines under 64 bytes would waste half of each cache line, and spend too much on barriers.
    pieces = (source.piece[1] for source in sources)
    least_depth = max(product.instruction.k, 512 // product.tokens.element.bits, *pieces)
    # A narrow tile waits for memory, so it keeps more in flight and leaves room for a second block.
    narrow = tokens <= 32
    longest_line_bits = 8 * (256 if narrow else 128)
    most_depth = max(least_depth, longest_line_bits // product.tokens.element.bits)
    budgets = (product.target.shared_bytes // 2,) * narrow + (product.target.shared_bytes,)

    for row_warps, token_warps in TILES[rows, tokens]:
        if rows % (row_warps * m) or tokens % (token_warps * n):
            continue
        for budget in budgets:
            for depth in (256, 128, 64, 32, 16, 8):
                if least_depth <= depth <= most_depth:
                    stage_counts = (
                        range(_MOST_STAGES, 2, -1) if product.copies_asynchronously else (2,)
                    )
                    for stages in stage_counts:
                        config = TiledConfig(
                            product, rows, tokens, depth, row_warps, token_warps, stages
                        )
                        if _is_legal(config, budget):
                            yield config


def _is_legal(config: TiledConfig, shared_budget: int) -> bool:
    # One thread stages each row's scale.
    stages_scales = not config.product.group_depth or config.rows <= config.threads
    return stages_scales and config.shared_bytes <= shared_budget and config.fits_registers
