"""The compile-time choices of csrc/device/warp_mma/kernel.cuh, and their shared memory."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from jax_mma.isa.dtypes import NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import TARGETS, Target
from jax_mma.isa.tile import can_repeat, warp_tile
from jax_mma.plan.arithmetic import MOST_PROMOTED_DEPTH, Arithmetic
from jax_mma.plan.problem import INDEX_WORD_DEPTH, Layout, block_values, ceil_div, round_up
from jax_mma.plan.roles import Output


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
            # Loads of 4 bytes, or of 4 narrower values, and stores of 8 bytes.
            return min(ceil_div(32, self.stored.bits), 4), max(64 // self.element.bits, 2)
        return 1, 128 // self.stored.bits

    @property
    def converts(self) -> bool:
        return self.stored != self.element.stored

    @property
    def stored_parts(self) -> int:
        return 1 if self.converts else self.parts

    @property
    def is_ready(self) -> bool:
        """Whether a plain copy serves. Fragments of wide types can be read transposed."""
        readable = self.layout is not Layout.TRANSPOSED or self.stored.bits >= 16
        return readable and not self.converts and self.parts == 1

    def stored_bytes(self, extent: int, depth: int) -> int:
        bits = self.stored.bits / 2 + 1 if self.layout is Layout.SPARSE else self.stored.bits
        return int(self.stored_parts * extent * depth * bits) // 8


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
    def token_form(self) -> tuple[NumberType, Layout]:
        return self.tokens.stored, self.tokens.layout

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
    """The arguments of its namesake in csrc/device/warp_mma/stage.cuh."""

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
    def thread_values(self) -> int:
        """Of the tile's sums."""
        return self.rows * self.tokens // self.threads

    @property
    def round_depth(self) -> int:
        if self.product.arithmetic.promoted_type is None:
            return self.depth
        # Groups divide the depth, so a round may span more stages and still never be ragged.
        return gcd(MOST_PROMOTED_DEPTH, self.product.group_depth or self._least_step_depth)

    @property
    def step_depth(self) -> int:
        """Of one iteration of the main loop."""
        return max(self._least_step_depth, self.round_depth)

    @property
    def _least_step_depth(self) -> int:
        """With both stages in a step, addresses are constants. NVIDIA's compiler would spill."""
        return self.depth * (2 if self.product.target.vendor == "amd" else 1)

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
        return min(
            wide, min(self.depth, self.round_depth) // row.k, row.index_sets if row.sparse else wide
        )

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
            total += ceil_div(self.depth, self.round_depth) * self.threads * 4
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

    def unit(self, source: Source, extent: int) -> tuple[int, int]:
        """The positions and the depth that a thread stages at once.

        A transposed unit has loads of up to 16 bytes, as far as that leaves every thread one.
        """
        positions, depth = source.piece
        if source.layout is Layout.TRANSPOSED:
            for_each_thread = extent * self.depth // (depth * self.threads)
            positions = max(positions, min(for_each_thread, 128 // source.stored.bits, extent))
        return positions, depth

    def units(self, source: Source, extent: int) -> int:
        """How many of them the busiest thread has."""
        return ceil_div(extent * self.depth // prod(self.unit(source, extent)), self.threads)

    def _tile(self, source: Source, extent: int, depth: int) -> SharedTile:
        product = self.product
        transposed = source.layout is Layout.TRANSPOSED and product.copies_asynchronously
        if self.instruction.family == "mfma" and source.element.bits != 6:
            # CDNA serves lanes in scattered groups, which only 32 bytes of padding would separate.
            return SharedTile(source.element, extent, depth, transposed, padding=0)
        # Lines an odd multiple of 16 bytes apart spread eight lanes' reads over 32 banks. Scalar
        # reads down a transposed tile, and wmma's alignment, each want twice that.
        wide = self.instruction.family == "wmma" or (transposed and source.element.bits > 16)
        padding = 32 if wide else 16
        return SharedTile(source.element, extent, depth, transposed, padding)
