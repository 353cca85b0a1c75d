"""The compile-time choices of csrc/device/sm90/kernel.cuh, and the resources that they need."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import gcd

from jax_mma.isa.dtypes import NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.nvidia import WGMMA
from jax_mma.plan.arithmetic import MOST_PROMOTED_DEPTH, Arithmetic
from jax_mma.plan.problem import INDEX_WORD_DEPTH, Layout, ceil_div, round_up
from jax_mma.plan.roles import Output

# Weight rows by tokens. Nothing else in a config depends on the sizes, so this list bounds the
# binaries that all token counts on one weight can need.
TILES = (
    (128, 8),
    (128, 16),
    (128, 32),
    (64, 64),
    (128, 64),
    (128, 128),
    (256, 128),
    (128, 192),
    (256, 192),
    (128, 256),
)

SLICE_ROWS = 64
SWIZZLE_BYTES = 128
INDEX_PADDING_ROWS = 16

_WARPGROUP_THREADS = 128
_TILE_ALIGNMENT = 1024
_CORE_REGISTERS = 65536
_CORE_SHARED_BYTES = 228 * 1024
_RESERVED_SHARED_BYTES = 1024  # by the system, for each block
_STAGE_BARRIER_BYTES = 16
_MOST_STAGES = 12
_MOST_OUTPUT_BUFFERS = 4
_MOST_BOX_SIDE = 256
# For addresses, counters and a conversion's temporaries. The tests check that no config spills.
_SPARE_REGISTERS = 24


@dataclass(frozen=True)
class Product:
    """All of a config that follows from the problem and not from the tile."""

    weight_type: NumberType
    weight_layout: Layout
    token_layout: Layout
    arithmetic: Arithmetic
    scale_type: NumberType
    group_depth: int  # 0 without group scales
    output: Output

    @property
    def sparse(self) -> bool:
        return self.weight_layout is Layout.SPARSE

    @property
    def promotes(self) -> bool:
        return self.arithmetic.promoted_type is not None

    @property
    def token_form(self) -> tuple[NumberType, Layout]:
        return self.arithmetic.token_type, self.token_layout

    @property
    def weight_in_registers(self) -> bool:
        wgmma_cannot_read = self.weight_layout is Layout.TRANSPOSED and self.weight_type.bits != 16
        return wgmma_cannot_read or self.weight_type != self.arithmetic.weight_type

    def instruction(self, tokens: int) -> Instruction:
        return WGMMA[self.arithmetic.weight_type, self.arithmetic.token_type, tokens, self.sparse]


@dataclass(frozen=True)
class HopperConfig:
    product: Product
    rows: int
    tokens: int
    depth: int  # of a stage
    round_depth: int  # of the products between two waits
    blocks_per_core: int

    @cached_property
    def instruction(self) -> Instruction:
        return self.product.instruction(self.tokens)

    @property
    def step_depth(self) -> int:
        return self.depth

    @property
    def consumers(self) -> int:
        return min(2, self.rows // SLICE_ROWS)

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * _WARPGROUP_THREADS

    @property
    def producer_registers(self) -> int:
        return 40 if self.blocks_per_core == 1 else 32

    @property
    def consumer_registers(self) -> int:
        at_entry = _CORE_REGISTERS // (self.threads * self.blocks_per_core) // 8 * 8
        pool = at_entry * (self.consumers + 1) - self.producer_registers
        return min(232, pool // self.consumers // 8 * 8)

    @property
    def registers_needed(self) -> int:
        product = self.product
        slices = self.rows // SLICE_ROWS // self.consumers
        sums = (slices + product.promotes) * self.tokens // 2
        weight = ceil_div(self.round_depth, 64) if product.sparse else 0
        if product.weight_in_registers:
            weight += 4 * product.arithmetic.weight_parts * self.round_depth // self.instruction.k
        weight += 8 * (product.arithmetic.weight_parts > 1)  # for what remains of a split value
        if product.weight_in_registers and product.weight_layout is Layout.TRANSPOSED:
            weight += 8 * (not product.promotes)  # for the words that are being transposed
        for_each_row = sum(not by_token for _, _, by_token in product.output.terms)
        if product.group_depth:
            for_each_row += 2 + 2 * self.depth // self.round_depth  # a pointer, two steps of scales
        weight_slices = 1 if product.promotes else slices
        return sums + weight_slices * weight + 2 * slices * for_each_row + _SPARE_REGISTERS

    @property
    def stored_weight_depth(self) -> int:
        return self.depth // 2 if self.product.sparse else self.depth

    @cached_property
    def weight_bytes(self) -> int:
        return self.rows * self.stored_weight_depth * self.product.weight_type.bits // 8

    @cached_property
    def index_bytes(self) -> int:
        words = (self.rows + INDEX_PADDING_ROWS) * self.depth // INDEX_WORD_DEPTH
        return 2 * words if self.product.sparse else 0

    @cached_property
    def token_bytes(self) -> int:
        arithmetic = self.product.arithmetic
        return arithmetic.token_parts * self.tokens * self.depth * arithmetic.token_type.bits // 8

    @cached_property
    def stage_bytes(self) -> int:
        parts = (self.weight_bytes, self.token_bytes, self.index_bytes)
        return sum(round_up(part, _TILE_ALIGNMENT) for part in parts)

    @property
    def chunk_tokens(self) -> int:
        return min(self.tokens, 16 if self.product.output.type.bits == 32 else 32)

    @cached_property
    def stages(self) -> int:
        room = self._shared_budget - 2 * self._bytes_per_output_buffer
        return min(_MOST_STAGES, room // (self.stage_bytes + _STAGE_BARRIER_BYTES))

    @property
    def output_buffers(self) -> int:
        room = self._shared_budget - self._ring_bytes
        return min(_MOST_OUTPUT_BUFFERS, room // self._bytes_per_output_buffer)

    @property
    def shared_bytes(self) -> int:
        return self._ring_bytes + self.output_buffers * self._bytes_per_output_buffer

    @cached_property
    def can_split(self) -> bool:
        """Whether the ring has room for a tile of partial sums."""
        return 4 * self.rows * self.tokens <= self.stages * self.stage_bytes

    @property
    def _shared_budget(self) -> int:
        return _CORE_SHARED_BYTES // self.blocks_per_core - _RESERVED_SHARED_BYTES

    @property
    def _ring_bytes(self) -> int:
        return self.stages * (self.stage_bytes + _STAGE_BARRIER_BYTES)

    @property
    def _bytes_per_output_buffer(self) -> int:
        chunk = SLICE_ROWS * self.chunk_tokens * self.product.output.type.bits // 8
        return self.consumers * round_up(chunk, _TILE_ALIGNMENT)


@lru_cache(maxsize=1024)
def configs_for(product: Product) -> tuple[HopperConfig, ...]:
    """The best config of each tile that the product fits."""
    tiles: tuple[tuple[int, int], ...] = TILES
    if product.token_layout is Layout.TRANSPOSED:
        tiles = tuple((rows, tokens) for rows, tokens in TILES if tokens % 64 == 0)  # whole panels
    if product.sparse and product.arithmetic.token_type.bits == 8:
        tiles = tuple(tile for tile in tiles if tile != (256, 192))  # it would spill one register
    best = (next(_legal_configs(product, rows, tokens), None) for rows, tokens in tiles)
    return tuple(config for config in best if config)


def _legal_configs(product: Product, rows: int, tokens: int) -> Iterator[HopperConfig]:
    """The most desirable first.

    Narrow tiles wait for memory, not for the tensor cores. Two of them to a core hide each other's
    start and end, and let clusters of any size be resident together. Next come four stages, and
    then deep stages and long rounds, which spend the least on barriers.
    """
    least_depth = 8 * SWIZZLE_BYTES // product.arithmetic.token_type.bits
    depths = [depth for depth in (256, 128, 64) if least_depth <= depth <= _MOST_BOX_SIDE]
    preferences = [(2, 4), (2, 3)] if tokens <= 64 else []
    preferences += [(1, 4), (1, 3), (1, 2)] if rows > SLICE_ROWS else []
    for blocks_per_core, least_stages in preferences:
        for depth in depths:
            config = HopperConfig(product, rows, tokens, depth, depth, blocks_per_core)
            if config.stages >= least_stages:
                yield from _with_rounds_that_fit(config)


def _with_rounds_that_fit(config: HopperConfig) -> Iterator[HopperConfig]:
    product = config.product
    round_depth = config.depth
    if product.promotes:
        round_depth = gcd(round_depth, MOST_PROMOTED_DEPTH, product.group_depth)
    # One instruction between waits would leave the tensor cores idle, unless a group forces that.
    least_round_depth = min(round_depth, 2 * config.instruction.k)
    if product.arithmetic.products > 1:
        least_round_depth = config.instruction.k
    while round_depth >= least_round_depth:
        candidate = replace(config, round_depth=round_depth)
        if candidate.registers_needed <= candidate.consumer_registers:
            yield candidate
        round_depth //= 2
