"""Plans the Hopper kernel: list the candidates, drop the illegal ones, take the cheapest."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from itertools import product as combinations

from jax_mma.isa.dtypes import F32, NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan.arithmetic import Arithmetic, arithmetic_for
from jax_mma.plan.config import Form, Plan, Tiling
from jax_mma.plan.hopper import cost
from jax_mma.plan.hopper.arguments import TMA_ALIGNMENT, launch_for, weight_lines
from jax_mma.plan.hopper.config import SLICE_ROWS, HopperConfig, Product, configs_for
from jax_mma.plan.problem import Layout, Operand, Problem, Unsupported, round_up

_MOST_CLUSTER_BLOCKS = 8
# TMA's coordinates are signed 32-bit numbers, and a row of f32 blocks counts as four words.
_MOST_EXTENT = 2**28
_MOST_PATCHES = 2**28


@dataclass(frozen=True)
class _Roles:
    """A problem with one operand cast as the weight and the other as the tokens."""

    weight_is_a: bool
    product: Product
    sizes: cost.Sizes
    weight_form: Form
    token_form: Form
    converts_tokens: bool


def plan(
    problem: Problem,
    target: Target,
    instructions: Set[Instruction] | None = None,
    tiling: Tiling | None = None,
) -> Plan:
    """The fastest plan by the cost model, among those with one of `instructions` and `tiling`."""
    if max(problem.a.extent, problem.b.extent, problem.depth, problem.batch_size) > _MOST_EXTENT:
        raise Unsupported(f"the kernel takes no size above {_MOST_EXTENT}")
    roles = _cast(problem, tiling.weight_is_a) if tiling else _best_roles(problem, instructions)
    configs = [
        config
        for config in configs_for(roles.product)
        if instructions is None or config.instruction in instructions
    ]
    if not configs:
        usable = dict.fromkeys(config.instruction.name for config in configs_for(roles.product))
        raise Unsupported(f"that instruction does not fit; these do: {', '.join(usable)}")

    candidates = [
        (cost.cycles(config, step, each, roles.sizes, target.cores), each, config)
        for config in configs
        for step in [cost.step_cycles(config)]
        for each in ([tiling] if tiling else _tilings(roles, config, target.cores))
        if _is_legal(config, each, roles.sizes)
    ]
    if not candidates:
        raise Unsupported(f"no legal tiling fits {tiling or 'so many tiles'}")
    _, tiling, config = min(candidates, key=lambda candidate: candidate[:2])

    forms = roles.weight_form, roles.token_form
    launch = launch_for(problem, config, tiling, roles.sizes, *forms, target.cores)
    summary = (
        f"{config.rows} weight rows x {config.tokens} tokens x {config.depth} deep, "
        f"{config.stages} stages, clusters of {tiling.cluster_rows} x {tiling.cluster_tokens} "
        f"tiles, K split {tiling.splits} ways, {launch.blocks} blocks"
    )
    return Plan(target, config, tiling, *forms, launch, summary, _xla_advantage(problem, roles))


def _xla_advantage(problem: Problem, roles: _Roles) -> str | None:
    plain_f32 = all(
        operand.type == F32 and not operand.layout.blocked and not operand.scales
        for operand in (problem.a, problem.b)
    )
    if plain_f32 and problem.precision.allows_tf32 and roles.product.arithmetic.products > 1:
        return "one tf32 product takes less tensor-core time than the kernel's three in bf16"
    return None


def _best_roles(problem: Problem, instructions: Set[Instruction] | None) -> _Roles:
    def may_be_tokens(operand: Operand) -> bool:
        return operand.layout is not Layout.SPARSE and operand.scales is None

    options = [
        _cast(problem, weight_is_a)
        for weight_is_a, tokens in ((False, problem.a), (True, problem.b))
        if may_be_tokens(tokens)
    ]
    if not options:
        raise Unsupported("only one operand can be sparse or have group scales in the kernel")

    def drawbacks(roles: _Roles) -> tuple[bool, int, bool]:
        misses_pin = instructions is not None and not any(
            config.instruction in instructions for config in configs_for(roles.product)
        )
        # Otherwise b stays the weight unless it is narrower than a slice: swapping whenever the
        # tokens outnumber the rows would double the binaries and gain nothing.
        b_is_narrow = problem.b.extent <= SLICE_ROWS and problem.b.extent < problem.a.extent
        converted = roles.sizes.token_matrices * roles.sizes.tokens if roles.converts_tokens else 0
        return misses_pin, converted, roles.weight_is_a != b_is_narrow

    return min(options, key=drawbacks)


def _cast(problem: Problem, weight_is_a: bool) -> _Roles:
    weight, tokens = (problem.a, problem.b) if weight_is_a else (problem.b, problem.a)
    arithmetic = _arithmetic(problem, weight, tokens)

    # wgmma transposes only 16-bit tokens.
    stays_transposed = tokens.layout is Layout.TRANSPOSED and arithmetic.token_type.bits == 16
    token_layout = Layout.TRANSPOSED if stays_transposed else Layout.DEPTH_MAJOR
    product = Product(
        weight_type=weight.type,
        weight_layout=weight.layout,
        token_layout=token_layout,
        arithmetic=arithmetic,
        scale_type=weight.scales.type if weight.scales else F32,
        group_depth=weight.scales.group_depth if weight.scales else 0,
        result_type=problem.result_type,
        result_rows_contiguous=not weight_is_a,
        batch_axes=len(problem.batch),
        terms=tuple(
            (term.type, term.varies_along_a, term.varies_along_b)
            if weight_is_a
            else (term.type, term.varies_along_b, term.varies_along_a)
            for term in problem.terms
        ),
        epilogue=problem.epilogue,
    )
    sizes = cost.Sizes(
        problem.batch_size,
        weight.extent,
        tokens.extent,
        problem.depth,
        problem.matrices(weight.batch_strides),
        problem.matrices(tokens.batch_strides),
    )
    return _Roles(
        weight_is_a,
        product,
        sizes,
        _aligned_form(weight.type, weight.layout, weight.extent, problem.depth, 1),
        _aligned_form(
            arithmetic.token_type,
            token_layout,
            tokens.extent,
            problem.depth,
            arithmetic.token_parts,
        ),
        converts_tokens=(arithmetic.token_type, token_layout) != (tokens.type, tokens.layout),
    )


def _arithmetic(problem: Problem, weight: Operand, tokens: Operand) -> Arithmetic:
    """A scale applies to whole instructions, so small groups need the shallower 16-bit ones."""
    group_depth = weight.scales.group_depth if weight.scales else 0
    depth_of_16_bit = 32 if weight.layout is Layout.SPARSE else 16
    if group_depth % depth_of_16_bit:
        raise Unsupported(f"the kernel needs a group size that is a multiple of {depth_of_16_bit}")
    eight_bit_allowed = group_depth % (2 * depth_of_16_bit) == 0
    return arithmetic_for(
        weight.type, tokens.type, problem.precision, eight_bit_allowed=eight_bit_allowed
    )


def _aligned_form(element: NumberType, layout: Layout, extent: int, depth: int, parts: int) -> Form:
    """TMA needs every line to be a multiple of 16 bytes."""
    if layout.blocked:
        extent = round_up(extent, 8 if layout is Layout.SPARSE else 4)  # of 2 and 12 bytes
    elif layout is Layout.TRANSPOSED:
        extent = round_up(extent, 8 * TMA_ALIGNMENT // element.bits)
    else:
        depth = round_up(depth, 8 * TMA_ALIGNMENT // element.bits)
    return Form(element, layout, extent, depth, parts)


def _tilings(roles: _Roles, config: HopperConfig, cores: int) -> Iterator[Tiling]:
    """The tilings that are worth costing."""
    sizes = roles.sizes
    row_pairs = (1, 2) if sizes.rows > config.rows else (1,)
    token_pairs = (1, 2) if sizes.tokens > config.tokens else (1,)
    for cluster_rows, cluster_tokens in combinations(row_pairs, token_pairs):
        whole = Tiling(roles.weight_is_a, config.rows, config.tokens, cluster_rows, cluster_tokens)
        yield whole
        if sizes.patches(whole) < 2 * cost.resident_clusters(config, whole, cores):
            most_splits = min(
                _MOST_CLUSTER_BLOCKS // whole.cluster_blocks, sizes.depth // config.depth
            )
            yield from (whole._replace(splits=splits) for splits in range(2, most_splits + 1))


def _is_legal(config: HopperConfig, tiling: Tiling, sizes: cost.Sizes) -> bool:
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
