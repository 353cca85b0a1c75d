"""Plans the Hopper kernel: list the candidates, drop the illegal ones, take the cheapest."""

from collections.abc import Iterator, Sequence
from itertools import product as combinations

from jax_mma.isa.dtypes import F32
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan.arithmetic import choose_arithmetic
from jax_mma.plan.config import Form, Plan
from jax_mma.plan.hopper import cost
from jax_mma.plan.hopper.arguments import launch_for, weight_lines
from jax_mma.plan.problem import Layout, Problem, Unsupported
from jax_mma.plan.roles import Roles, best_roles
from jax_mma.plan.sm90 import HopperConfig, Product, configs_for
from jax_mma.plan.tiling import Sizes, Tiling

_MOST_CLUSTER_BLOCKS = 8
# TMA's coordinates are signed 32-bit numbers, and a row of f32 blocks counts as four words.
_MOST_EXTENT = 2**28
_MOST_PATCHES = 2**28


def plan(
    problem: Problem, target: Target, rows: Sequence[Instruction], tiling: Tiling | None
) -> Plan:
    """The fastest plan by the cost model that uses one of `rows`, and `tiling` if given."""
    if max(problem.a.extent, problem.b.extent, problem.depth, problem.batch_size) > _MOST_EXTENT:
        raise Unsupported(f"the kernel takes no size above {_MOST_EXTENT}")
    roles, product = best_roles(problem, tiling, lambda roles: _product(roles, rows))
    configs = [config for config in configs_for(product) if config.instruction in rows]
    if not configs:
        usable = dict.fromkeys(config.instruction.name for config in configs_for(product))
        raise Unsupported(
            f"that instruction does not fit this product; these do: {', '.join(usable)}"
        )

    sizes = roles.sizes
    candidates = [
        (cost.cycles(config, step, each, sizes, target.cores), each, config)
        for config in configs
        for step in [cost.step_cycles(config)]
        for each in ([tiling] if tiling else _tilings(roles, config, target.cores))
        if _is_legal(config, each, sizes)
    ]
    if not candidates:
        raise Unsupported(f"no legal tiling fits {tiling or 'so many tiles'}")
    _, tiling, config = min(candidates, key=lambda candidate: candidate[:2])

    forms = (
        Form.aligned(product.weight_type, product.weight_layout, sizes.rows, sizes.depth),
        Form.aligned(
            *product.token_form, sizes.tokens, sizes.depth, product.arithmetic.token_parts
        ),
    )
    launch = launch_for(roles, config, tiling, *forms, target.cores)
    summary = (
        f"{config.rows} weight rows x {config.tokens} tokens x {config.depth} deep, "
        f"{config.stages} stages, clusters of {tiling.cluster_rows} x {tiling.cluster_tokens} "
        f"tiles, split-K of {tiling.splits}, {launch.blocks} blocks"
    )
    return Plan(
        problem, target, config, tiling, *forms, launch, summary, _xla_advantage(problem, product)
    )


def _xla_advantage(problem: Problem, product: Product) -> str | None:
    plain_f32 = all(
        operand.type == F32 and not operand.layout.blocked and not operand.scales
        for operand in (problem.a, problem.b)
    )
    if plain_f32 and problem.precision.allows_tf32 and product.arithmetic.products > 1:
        return "one tf32 product takes less tensor-core time than the kernel's three in bf16"
    return None


def _product(roles: Roles, rows: Sequence[Instruction]) -> Product:
    sparse = roles.weight.layout is Layout.SPARSE
    if sparse and not any(row.sparse for row in rows):
        raise Unsupported("a sparse operand needs the sparse form of wgmma")
    arithmetic, _ = choose_arithmetic(roles, [row for row in rows if row.sparse == sparse])
    # wgmma transposes only 16-bit tokens.
    stays_transposed = roles.tokens.layout is Layout.TRANSPOSED and arithmetic.token_type.bits == 16
    return Product(
        weight_type=roles.weight.type,
        weight_layout=roles.weight.layout,
        token_layout=Layout.TRANSPOSED if stays_transposed else Layout.DEPTH_MAJOR,
        arithmetic=arithmetic,
        scale_type=roles.scale_type,
        group_depth=roles.group_depth,
        output=roles.output,
    )


def _tilings(roles: Roles, config: HopperConfig, cores: int) -> Iterator[Tiling]:
    """The tilings that are worth costing."""
    sizes = roles.sizes
    row_pairs = (1, 2) if sizes.rows > config.rows else (1,)
    token_pairs = (1, 2) if sizes.tokens > config.tokens else (1,)
    for cluster_rows, cluster_tokens in combinations(row_pairs, token_pairs):
        whole = Tiling(roles.weight_is_a, config.rows, config.tokens, cluster_rows, cluster_tokens)
        yield whole
        if sizes.patches(whole) < 2 * cost.resident_clusters(config, whole, cores):
            most = min(_MOST_CLUSTER_BLOCKS // whole.cluster_blocks, sizes.depth // config.depth)
            yield from (whole._replace(splits=splits) for splits in range(2, most + 1))


def _is_legal(config: HopperConfig, tiling: Tiling, sizes: Sizes) -> bool:
    # Each block of a pair loads half of a shared panel's lines, in whole swizzle patterns.
    can_share_tokens = config.tokens >= 16
    can_share_weight = not config.product.weight_layout.blocked or weight_lines(config) >= 2
    return (
        (tiling.rows, tiling.tokens) == (config.rows, config.tokens)
        and tiling.cluster_blocks <= _MOST_CLUSTER_BLOCKS
        and (tiling.cluster_rows == 1 or can_share_tokens)
        and (tiling.cluster_tokens == 1 or can_share_weight)
        and (tiling.splits == 1 or config.can_split)
        and sizes.patches(tiling) <= _MOST_PATCHES
    )
