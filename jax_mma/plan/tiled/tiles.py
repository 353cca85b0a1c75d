"""The tiles of the tiled kernel, and the best config of each that a product fits."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod

from jax_mma.plan.tiled.registers import fits_registers
from jax_mma.plan.warp_mma import Product, TiledConfig

# Weight rows by tokens, each with the grids of warps that could share it, the preferred one first.
TILES = {
    (128, 8): ((4, 1),),
    (128, 16): ((4, 1), (8, 1)),
    (128, 32): ((4, 1), (8, 1)),
    (64, 64): ((2, 2), (1, 1), (2, 4)),
    (128, 64): ((2, 2), (4, 2), (2, 1)),
    (256, 64): ((4, 1),),
    (128, 128): ((2, 2), (4, 2)),
    (256, 128): ((2, 2), (4, 2)),
    (128, 256): ((2, 2), (2, 4)),
    (256, 256): ((2, 2), (4, 2)),
}

_MOST_STAGES = 4


@lru_cache(maxsize=1024)
def configs_for(product: Product) -> tuple[TiledConfig, ...]:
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
        # Where pieces are large, it takes more depth to give every thread one.
        threads = row_warps * token_warps * product.target.warp_threads
        busy_depth = threads * prod(product.weight.piece) // rows
        for budget in budgets:
            for depth in (256, 128, 64, 32, 16, 8):
                if least_depth <= depth <= max(most_depth, busy_depth):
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
    product = config.product
    if product.group_depth and config.rows > config.threads:
        return False  # one thread stages each row's scale
    idle_threads = config.rows * config.depth < config.threads * prod(product.weight.piece)
    crowded = product.target.vendor == "amd" and product.group_depth and config.warps > 4
    if idle_threads and crowded:
        return False  # clang would gather the conversions behind a branch, and spill
    return config.shared_bytes <= shared_budget and fits_registers(config)
