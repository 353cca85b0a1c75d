"""Plans the tiled kernel: the best instruction for the types, and then the cheapest tiling."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jax_mma.isa.dtypes import F16, NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan.arithmetic import Arithmetic, choose_arithmetic
from jax_mma.plan.config import Form, Plan
from jax_mma.plan.expression import identity
from jax_mma.plan.launch import Argument, Launch, Pointer, schedule, shared_arguments
from jax_mma.plan.problem import (
    Layout,
    Operand,
    Precision,
    Problem,
    Unsupported,
    ceil_div,
    round_up,
)
from jax_mma.plan.roles import Roles, best_roles
from jax_mma.plan.tiled import cost
from jax_mma.plan.tiled.tiles import configs_for
from jax_mma.plan.tiling import Tiling
from jax_mma.plan.warp_mma import Product, Source, TiledConfig

_SPLITS = (2, 3, 4, 6, 8, 12, 16)
_BAND = 8  # token tiles that are finished before the next rows start
# Offsets within two stages have 32 bits, and those have up to 512 lines.
_MOST_LINE_BYTES = 2**23
_MOST_EXTENT = 2**28
_MOST_BLOCKS = 2**23  # HIP counts a grid's threads in 32 bits


def plan(
    problem: Problem,
    target: Target,
    rows: Sequence[Instruction],
    tiling: Tiling | None,
    *,
    pinned: bool,
) -> Plan:
    """The fastest plan by the cost model that uses one of `rows`, and `tiling` if given."""
    roles, product = best_roles(
        problem, tiling, lambda roles: _product(roles, target, rows, pinned)
    )
    sizes = roles.sizes
    forms = [
        Form.aligned(source.stored, source.layout, extent, sizes.depth, source.stored_parts)
        for source, extent in ((product.weight, sizes.rows), (product.tokens, sizes.tokens))
    ]
    if max(sizes) > _MOST_EXTENT or any(_line_bytes(form) >= _MOST_LINE_BYTES for form in forms):
        raise Unsupported(
            f"the kernel takes no contiguous axis of {_MOST_LINE_BYTES} bytes, and no size above "
            f"{_MOST_EXTENT}"
        )

    if not configs_for(product):
        raise Unsupported("no legal tiling of this product fits the registers and shared memory")
    candidates = [
        (cost.cycles(config, each, sizes, target.cores), each, config)
        for config in configs_for(product)
        for each in ([tiling] if tiling else _tilings(roles, config, target.cores))
        if each[1:5] == (config.rows, config.tokens, 1, 1)
        and each.splits <= ceil_div(sizes.depth, config.step_depth)
        and sizes.patches(each) * each.splits < _MOST_BLOCKS
    ]
    if not candidates:
        raise Unsupported(f"no legal tiling fits {tiling or 'so many tiles'}")
    _, tiling, config = min(candidates, key=lambda candidate: candidate[:2])
    if tiling.splits > 1:
        roles = Roles(_sums_only(problem), roles.weight_is_a)
        config = replace(config, product=replace(product, output=roles.output))

    launch = _launch(roles, config, tiling, *forms)
    pipeline = "cp.async" if product.copies_asynchronously else "register"
    summary = (
        f"{config.rows} weight rows x {config.tokens} tokens x {config.depth} deep, {config.warps} "
        f"warps, {config.stages} {pipeline} stages, split-K of {tiling.splits}, {launch.blocks} "
        "blocks" + ", the sparse operand expanded tile by tile" * product.expands
    )
    return Plan(
        roles.problem,
        target,
        config,
        tiling,
        forms[0],
        forms[1],
        launch,
        summary,
        partial_results=tiling.splits,
    )


def preference(row: Instruction) -> tuple[float, ...]:
    """Sorts the best first: the fastest, then with a known layout, one block, 16 rows, and deep."""
    return -row.rate, row.family == "wmma", row.blocks, abs(row.m - 16), -row.k, -row.c_type.bits


def _product(roles: Roles, target: Target, rows: Sequence[Instruction], pinned: bool) -> Product:
    usable = [row for row in rows if _is_usable(row, roles, pinned)]
    if not usable:
        raise Unsupported("dense instructions for 6 and 4 bits take no sparse operand")
    sparse, dense = ([row for row in usable if row.sparse == kind] for kind in (True, False))
    try:
        arithmetic, fitting = choose_arithmetic(roles, sparse)
    except Unsupported:
        if not dense:
            raise
        arithmetic, fitting = choose_arithmetic(roles, dense)

    wants_f16_sums = _wants_f16_sums(roles)
    instruction = min(
        fitting, key=lambda row: (wants_f16_sums and row.c_type != F16, preference(row))
    )
    if instruction.family == "wmma" and arithmetic.promoted_type:
        raise Unsupported(
            "wmma does not say which row a value belongs to, so it cannot apply group scales"
        )
    return Product(
        target.name,
        instruction,
        *_sources(roles, arithmetic),
        arithmetic,
        roles.scale_type,
        roles.group_depth,
        roles.output,
    )


def _is_usable(row: Instruction, roles: Roles, pinned: bool) -> bool:
    layouts = (roles.weight.layout, roles.tokens.layout)
    sub_byte = min(row.a_type.bits, row.b_type.bits) < 8
    if (row.sparse or sub_byte) and row.sparse != (layouts[0] is Layout.SPARSE):
        return False
    if pinned:
        return True
    # Sources disagree on how mixed widths and 6-bit values lie, and 4-bit ones cannot be
    # transposed.
    if sub_byte and ({row.a_type.bits, row.b_type.bits} != {4} or Layout.TRANSPOSED in layouts):
        return False
    return row.c_type.bits >= 32 or (row.c_type == F16 and _wants_f16_sums(roles))


def _wants_f16_sums(roles: Roles) -> bool:
    """Never for two narrow operands, whose integer sums must be exact."""
    widest = max(roles.weight.type.bits, roles.tokens.type.bits)
    return roles.problem.precision is Precision.F16_SUMS and widest > 8


def _sources(roles: Roles, arithmetic: Arithmetic) -> tuple[Source, Source]:
    def source(operand: Operand, element: NumberType, parts: int) -> Source:
        needs_pass = element.bits < 8 and operand.layout is Layout.TRANSPOSED
        return Source(
            operand.type, Layout.DEPTH_MAJOR if needs_pass else operand.layout, element, parts
        )

    tokens = source(roles.tokens, arithmetic.token_type, arithmetic.token_parts)
    if tokens.converts:
        # Every tile of rows would convert them again. XLA does it once, often as it computes them.
        tokens = replace(tokens, stored=tokens.element.stored, layout=Layout.DEPTH_MAJOR)
    return source(roles.weight, arithmetic.weight_type, arithmetic.weight_parts), tokens


def _line_bytes(form: Form) -> int:
    return (form.depth if form.layout is Layout.DEPTH_MAJOR else form.extent) * form.type.bits // 8


def _tilings(roles: Roles, config: TiledConfig, cores: int) -> Iterator[Tiling]:
    whole = Tiling(roles.weight_is_a, config.rows, config.tokens)
    yield whole
    if roles.sizes.patches(whole) < 2 * cores:
        yield from (whole._replace(splits=splits) for splits in _SPLITS)


def _sums_only(problem: Problem) -> Problem:
    sums = problem.sum_type
    return replace(problem, terms=(), epilogue=identity(sums.name), result_type=sums)


def _launch(
    roles: Roles, config: TiledConfig, tiling: Tiling, weight: Form, tokens: Form
) -> Launch:
    sizes, product = roles.sizes, config.product
    arguments: list[Argument] = [
        _operand_arrays("weight", product.weight, weight, sizes.rows),
        _operand_arrays("tokens", product.tokens, tokens, sizes.tokens),
        Pointer("result"),
        *shared_arguments(roles),
        schedule(sizes, tiling, config.step_depth, _BAND),
        sizes.batch,
    ]
    return Launch(
        sizes.patches(tiling) * tiling.splits, config.threads, 1, config.shared_bytes, arguments
    )


def _operand_arrays(buffer: str, source: Source, form: Form, extent: int) -> list[Argument]:
    """The members of OperandArrays."""
    depth = round_up(form.depth, source.piece[1]) if form.layout.blocked else form.depth
    indices = Pointer("indices" if form.layout is Layout.SPARSE else None)
    return [[Pointer(buffer), form.value_extent(extent), depth], [indices, form.extent, depth]]
