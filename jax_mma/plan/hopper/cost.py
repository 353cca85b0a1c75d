"""A model of the Hopper kernel's time, in cycles, that is good enough to rank tilings.

The constants are published figures for the H100 SXM and estimates. None was fitted to this kernel.
"""

from jax_mma.plan.problem import ceil_div
from jax_mma.plan.sm90 import SLICE_ROWS, HopperConfig
from jax_mma.plan.tiling import Sizes, Tiling

# In bytes a cycle for each core.
_MEMORY_RATE = 13
_L2_RATE = 40
_INTAKE_RATE = 64
_SHARED_RATE = 128
_REMOTE_SHARED_RATE = 24

_MEMORY_LATENCY = 1800  # of a copy while the memory is busy
_ROUND_LATENCY = 130  # from the first instruction of a round to the end of its wait
_CLUSTER_BARRIER = 250
_SHORTEST_INSTRUCTION = 16
_CONVERSION_CYCLES = 32  # to convert the weight of one instruction
_RESULTS_PER_CYCLE = 12


def resident_clusters(config: HopperConfig, tiling: Tiling, cores: int) -> int:
    # A cluster stays within one group of cores, and the groups differ in size from chip to chip.
    usable_cores = cores if tiling.cluster_blocks <= 2 else cores * 10 // 11
    return max(1, usable_cores * config.blocks_per_core // tiling.cluster_blocks)


def step_cycles(config: HopperConfig) -> float:
    """How long one stage occupies a core: the busiest of tensor cores, shared memory and ALUs."""
    product = config.product
    weight_instructions = config.rows // SLICE_ROWS * config.depth // config.instruction.k
    instructions = weight_instructions * product.arithmetic.products
    tensor = instructions * max(config.tokens / 2, _SHORTEST_INSTRUCTION)

    token_reads = instructions * config.tokens * (64 if product.sparse else 32)
    weight_passes = 1 if product.weight_in_registers else product.arithmetic.products
    weight_reads = weight_passes * config.weight_bytes + config.index_bytes
    # Fills are charged to the same port as reads, which is the cautious reading of the hardware.
    shared = (token_reads + weight_reads + config.stage_bytes) / _SHARED_RATE

    alu = 0.0
    if product.weight_in_registers:
        alu += weight_instructions * product.arithmetic.weight_parts * _CONVERSION_CYCLES
    if product.promotes:
        alu += config.depth // config.round_depth * config.rows * config.tokens / 128
    return max(tensor, shared, alu, config.stage_bytes / _INTAKE_RATE)


def cycles(config: HopperConfig, step: float, tiling: Tiling, sizes: Sizes, cores: int) -> float:
    """The whole launch, given `step_cycles(config)`."""
    all_steps = ceil_div(sizes.depth, config.depth)
    steps = ceil_div(all_steps, tiling.splits)
    patches = sizes.patches(tiling)
    blocks = patches * tiling.cluster_blocks
    waves = ceil_div(patches, resident_clusters(config, tiling, cores))

    # One block alone is held back by latencies, and a full core by throughput.
    rounds = config.depth // config.round_depth
    lone_step = max(step, _MEMORY_LATENCY / (config.stages - 1), rounds * _ROUND_LATENCY)
    compute = steps * max(waves * lone_step, ceil_div(blocks, cores) * step)

    weight_bytes = (config.weight_bytes + config.index_bytes) * min(1, sizes.rows / config.rows)
    token_bytes = config.token_bytes * min(1, sizes.tokens / config.tokens)
    block_bytes = weight_bytes / tiling.cluster_tokens + token_bytes / tiling.cluster_rows
    l2 = blocks * steps * block_bytes / (_L2_RATE * cores)

    weight_tiles = sizes.weight_matrices * sizes.rows / config.rows
    token_tiles = sizes.token_matrices * sizes.tokens / config.tokens
    step_bytes = weight_tiles * (config.weight_bytes + config.index_bytes)
    step_bytes += token_tiles * config.token_bytes
    memory = all_steps * step_bytes / (_MEMORY_RATE * cores)

    results = config.rows * min(config.tokens, sizes.tokens)
    ending = results / _RESULTS_PER_CYCLE / tiling.splits
    if tiling.splits > 1:
        ending += _CLUSTER_BARRIER + 4 * results * (1 / _SHARED_RATE + 1 / _REMOTE_SHARED_RATE)
    fixed = 2 * _CLUSTER_BARRIER if tiling.cluster_blocks > 1 else 0

    # The three limits never overlap perfectly, so slack in the other two is worth a little.
    slowest, *others = sorted((compute, l2, memory), reverse=True)
    return slowest + sum(others) / 8 + waves * ending + fixed
