"""A coarse model of the tiled kernel's time, in cycles, to rank tilings. None of it is fitted."""

from math import prod

from jax_mma.plan.problem import Layout, ceil_div
from jax_mma.plan.tiling import Sizes, Tiling
from jax_mma.plan.warp_mma import TiledConfig

# In bytes a cycle for each core.
_MEMORY_RATE = 10
_L2_RATE = 32
_SHARED_RATE = 128

_MEMORY_LATENCY = 1200
_SECOND_KERNEL = 6000  # to launch the one that adds up the splits
_MATRIX_UNITS = 4  # of a core
_VECTOR_LANES = 64
_PRODUCTS_PER_CYCLE = 256  # of 16-bit values in one unit, where the catalog has no cycle count


def cycles(config: TiledConfig, tiling: Tiling, sizes: Sizes, cores: int) -> float:
    product = config.product
    blocks = sizes.patches(tiling) * tiling.splits
    steps = ceil_div(ceil_div(sizes.depth, config.step_depth), tiling.splits)
    stages = steps * config.step_depth // config.depth
    resident = cores * min(4, product.target.shared_bytes // config.shared_bytes)

    stage = _stage_cycles(config)
    lone_stage = max(stage, _MEMORY_LATENCY / (config.stages - 1))
    compute = stages * max(ceil_div(blocks, resident) * lone_stage, ceil_div(blocks, cores) * stage)
    l2 = blocks * stages * config.loaded_bytes / (_L2_RATE * cores)
    operand_bytes = product.weight.stored_bytes(sizes.weight_matrices * sizes.rows, sizes.depth)
    operand_bytes += product.tokens.stored_bytes(sizes.token_matrices * sizes.tokens, sizes.depth)
    memory = operand_bytes / (_MEMORY_RATE * cores)

    reduction = 0.0
    if tiling.splits > 1:
        partial_bytes = 4 * tiling.splits * sizes.batch * sizes.rows * sizes.tokens
        reduction = _SECOND_KERNEL + 2 * partial_bytes / (_MEMORY_RATE * cores)
    slowest, *others = sorted((compute, l2, memory), reverse=True)
    return slowest + sum(others) / 8 + reduction


def _stage_cycles(config: TiledConfig) -> float:
    """How long one stage occupies a core. The lesser kinds of work hide only in part."""
    row, products = config.instruction, config.product.arithmetic.products
    work = products * config.rows * config.tokens * config.depth
    if row.rate:
        matrix = work / row.rate
    else:
        matrix = work * row.stored_k / row.k * row.a_type.bits / 16 / _PRODUCTS_PER_CYCLE
    matrix /= min(config.warps, _MATRIX_UNITS)
    shared = (config.stage_bytes + products * config.warps * config.fragment_bytes) / _SHARED_RATE
    vector = _vector_work(config) * config.threads / _VECTOR_LANES
    slowest, *others = sorted((matrix, shared, vector), reverse=True)
    return slowest + sum(others) / 4


def _vector_work(config: TiledConfig) -> float:
    """Roughly how many instructions a thread spends on a stage's conversion and promotion."""
    product, weight = config.product, config.product.weight
    values = config.units(weight, config.rows) * prod(config.unit(weight, config.rows))
    values //= 2 if weight.layout is Layout.SPARSE else 1
    work = values * (3.0 * weight.parts * weight.converts + 4 * product.expands)
    if product.arithmetic.promoted_type:
        work += 1.5 * config.thread_values * config.depth / config.round_depth
    return work
