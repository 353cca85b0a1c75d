"""Brings labelled arrays into the form that a kernel reads, by reshapes where memory order allows.

`flatten` makes stacks of matrices, and so a Problem. `kernel_buffers` then adapts them to a Config.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mma.arrays.base import Operand, bits_of, todense
from jax_mma.arrays.blocked import BlockedMatrix
from jax_mma.arrays.nibbles import Nibbles, is_nibbles
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.isa.dtypes import (
    BY_NAME,
    F64,
    GROUP_SCALE_TYPES,
    OPERAND_TYPES,
    RESULT_TYPES,
    TERM_TYPES,
    NumberType,
)
from jax_mma.ops.dtypes import has_wide_range, is_inexact
from jax_mma.ops.spec import Inputs, Labels, Spec, align, extra_pass, values_of
from jax_mma.plan import problem as planned
from jax_mma.plan.arithmetic import MAX_INTERVAL_K
from jax_mma.plan.config import Config
from jax_mma.plan.problem import (
    GroupScales,
    Layout,
    Problem,
    Ragged,
    Term,
    Unsupported,
    ceil_div,
    identity,
    round_up,
)


class _Side(NamedTuple):
    """An operand whose axes end with the `free` ones and the contracted ones, in either order."""

    operand: Operand
    labels: str
    free: str
    mn_major: bool  # whether the contracted axes come first


def flatten(spec: Spec, inputs: Inputs) -> tuple[Problem, Inputs, Callable[[jax.Array], jax.Array]]:
    """The problem, its inputs with one batch axis each, and the way from its output to the result.

    Raises Unsupported for types that no kernel has.
    """
    # To a kernel, groups are a batch axis, even where they all write into one matrix.
    result_labels, sizes = spec.labels.result, spec.labels.sizes(inputs)
    labels = spec.labels._replace(result=spec.labels.kept)
    if spec.sum_dtype not in (jnp.float32, jnp.float64, jnp.int32):
        raise Unsupported(
            f"no kernel sums in {spec.sum_dtype}; they sum in float32, float64 or int32"
        )

    def size(group: str) -> int:
        return prod(sizes[label] for label in group)

    a, b = _side("a", "b", spec, inputs), _side("b", "a", spec, inputs)
    up = None if inputs.up is None else _side("b", "a", spec, inputs.each_product[1])
    output_m_major = bool(labels.result) and labels.result[-1] in a.free
    if output_m_major:
        b, a = _fit_to_result(b, a, labels.result)
    else:
        a, b = _fit_to_result(a, b, labels.result)
    matrix = (b.free, a.free) if output_m_major else (a.free, b.free)
    batch = "".join(label for label in labels.result if label not in a.free + b.free)
    order = batch + "".join(matrix)

    steps = spec.epilogue.steps if spec.epilogue else identity(spec.sum_dtype.name)
    terms, term_labels = [], []
    for term, own in zip(inputs.terms, labels.terms, strict=True):
        # A term varies along a whole side of the matrix or not at all.
        varying = [free for free in matrix if size(_common(free, own)) > 1]
        term_labels.append(_common(batch, own) + "".join(varying))
        whole = _common(order, own + term_labels[-1])
        with extra_pass("a term that varies along only some of the token axes is broadcast"):
            term = jnp.broadcast_to(align(term, own, whole), [sizes[label] for label in whole])
        with extra_pass(f"a {term.dtype} term is converted to {steps[0].type}"):
            terms.append(term if _number_type(term) in TERM_TYPES else term.astype(steps[0].type))

    each_batch = [_common(own, batch) for own in (a.labels, b.labels, *term_labels)]
    extents, (a_strides, b_strides, *term_strides) = _merge_batch_axes(batch, each_batch, sizes)
    k = size(labels.contracted)
    a_stack, a_planned = _stack("a", a, labels.contracted, size(a.free), k, a_strides)
    b_stack, b_planned = _stack("b", b, labels.contracted, size(b.free), k, b_strides)

    up_stack = None
    if up:
        up_stack, _ = _stack(
            "up", up._replace(free=b.free), labels.contracted, size(b.free), k, b_strides
        )
        b_planned = replace(
            b_planned, is_paired=True, up_scale_terms=_places("up", spec.scale_terms)
        )
    ragged = None
    if labels.ragged:
        token = labels.ragged[1]
        ragged = Ragged.M if token in a.free else Ragged.N if token in b.free else Ragged.K

    def with_codes_marked(name: str, operand: planned.Operand, other: Operand) -> planned.Operand:
        own_terms = _places(name, spec.scale_terms)
        is_scaled = operand.scales is not None or bool(own_terms)
        holds_codes = is_scaled and operand.type.bits <= 8 and has_wide_range(other.dtype)
        return replace(operand, holds_codes=holds_codes, scale_terms=own_terms)

    output_type, last_type = BY_NAME.get(spec.result_dtype.name), BY_NAME[steps[-1].type]
    is_storable = output_type in RESULT_TYPES and (output_type == F64) == (last_type == F64)
    problem = Problem(
        with_codes_marked("a", a_planned, b_stack),
        with_codes_marked("b", b_planned, a_stack),
        sum_type=BY_NAME[spec.sum_dtype.name],
        epilogue=steps,
        output_type=output_type if output_type and is_storable else last_type,
        terms=tuple(
            Term(
                BY_NAME[term.dtype.name], bool(_common(own, a.free)), bool(_common(own, b.free)), at
            )
            for term, own, at in zip(terms, term_labels, term_strides, strict=True)
        ),
        scale_terms=len(spec.scale_terms),
        batch=extents,
        precision=spec.precision,
        output_m_major=output_m_major,
        ragged=ragged,
        listed_groups=len(inputs.groups.sizes) if inputs.groups else 0,
    )

    def restore(output: jax.Array) -> jax.Array:
        written = _common(order, result_labels)
        with extra_pass("the result is transposed"):
            return align(output.reshape([sizes[each] for each in written]), written, result_labels)

    return problem, Inputs(a_stack, b_stack, tuple(terms), up_stack, inputs.groups), restore


def _places(owner: str, owners: tuple[str, ...]) -> tuple[int, ...]:
    return tuple(place for place, each in enumerate(owners) if each == owner)


def contracted_in_order(labels: Labels, inputs: Inputs) -> str:
    """The contracted labels as they merge into K. Blocks or groups run along the last of them."""
    runs = dict.fromkeys(labels.contracted, 0)
    for operand, own in ((inputs.a, labels.a), (inputs.b, labels.b)):
        values = values_of(operand)
        if isinstance(values, BlockedMatrix) and own[values.axis] in runs:
            return labels.contracted.replace(own[values.axis], "") + own[values.axis]
        if isinstance(operand, Quantized):
            blocks = zip(own, operand.scale.shape, operand.block_shape, strict=True)
            runs |= {
                label: size > 1 for label, count, size in blocks if label in runs and count > 1
            }
    return "".join(sorted(runs, key=runs.__getitem__))


def _with_values(operand: Operand, values: Operand) -> Operand:
    return operand.replace(values=values) if isinstance(operand, Quantized) else values


def _is_transposed(values: Operand) -> bool:
    """Whether dense values lie in memory with their last two axes swapped."""
    return isinstance(values, Nibbles) and values.axis == -2


def _number_type(array: Operand) -> NumberType | None:
    return BY_NAME.get(array.dtype.name)


def _common(labels: str, others: str) -> str:
    return "".join(label for label in labels if label in others)


def _suffix(labels: str, keeps: Callable[[str], bool]) -> str:
    return "".join(takewhile(keeps, labels[::-1]))[::-1]


def _side(name: str, other: str, spec: Spec, inputs: Inputs) -> _Side:
    labels: str = getattr(spec.labels, name)
    contracted = contracted_in_order(spec.labels, inputs)

    def is_free(label: str) -> bool:
        return label not in getattr(spec.labels, other) + spec.labels.selected

    # Kernels read blocks and groups only along K, and a backward product has them across.
    operand = _in_kernel_type(name, getattr(inputs, name), spec)
    if isinstance(operand, Quantized) and spec.backward:
        dtype = jnp.bfloat16 if getattr(inputs, other).dtype == jnp.bfloat16 else jnp.float32
        with extra_pass(f"{name} is dequantized"):
            operand = operand.todense().astype(dtype)
    if isinstance(operand, BlockedMatrix) and not contracted.endswith(labels[operand.axis]):
        with extra_pass(f"{name} is expanded"):
            operand = operand.todense()

    values = values_of(operand)
    if _is_transposed(values):
        row = labels[-2:].replace(contracted, "")
        if len(row) == 1 == len(contracted) and is_free(row):
            return _Side(operand, labels, row, mn_major=labels[-1] == row)
    elif isinstance(values, BlockedMatrix):
        row = labels[-3 - values.axis]
        if len(contracted) == 1 and is_free(row):
            return _Side(operand, labels, row, mn_major=values.axis == -2)
    elif len(contracted) == 1 or not isinstance(operand, Quantized):
        free = _suffix(labels, is_free)
        if free and labels.removesuffix(free).endswith(contracted):
            return _Side(operand, labels, free, mn_major=True)
        if labels.endswith(contracted):
            free = _suffix(labels.removesuffix(contracted), is_free)
            return _Side(operand, labels, free, mn_major=False)

    outer = "".join(sorted((label for label in labels if label not in contracted), key=is_free))
    free = _suffix(outer, is_free)
    free = free[-1:] if isinstance(values, BlockedMatrix) else free
    with extra_pass(f"{name} is transposed"):
        operand = _with_k_last(operand, labels, outer if free else outer + "1", contracted)
    return _Side(operand, outer + contracted, free, mn_major=False)


def _with_k_last(operand: Operand, own: str, outer: str, contracted: str) -> Operand:
    """The operand with the axes `outer` and then one for all of K, as compressed as it was."""

    def merged(array: Any) -> Any:
        sizes = dict(zip(own, array.shape, strict=True))
        ordered = array.transpose([own.index(label) for label in _common(outer + contracted, own)])
        return ordered.reshape(*(sizes.get(label, 1) for label in outer), -1)

    def merged_blocks(leaf: jax.Array) -> jax.Array:
        within_block = "_" if leaf.ndim > len(own) else ""
        stored = own[:-2] + own[values.axis] + own[-3 - values.axis] + within_block
        aligned = align(leaf, stored, outer[:-1] + contracted + outer[-1] + within_block)
        batch = aligned.shape[: len(outer) - 1]
        return aligned.reshape(*batch, -1, *aligned.shape[len(batch) + len(contracted) :])

    values = values_of(operand)
    if isinstance(values, BlockedMatrix):
        values = replace(jax.tree.map(merged_blocks, values), axis=-1)
    else:
        values = merged(values)
    if not isinstance(operand, Quantized):
        return values
    k_axis = own.index(contracted[-1])
    scale, zero_point = jax.tree.map(
        merged, _repeated_scales(operand, {k_axis}), is_leaf=is_nibbles
    )
    short_group = (None,) * operand.ndim + operand.uneven_block
    return operand.replace(
        values=values,
        scale=scale,
        zero_point=zero_point,
        uneven_block=(None, short_group[k_axis - operand.ndim]),
    )


def _repeated_scales(operand: Quantized, kept: set[int]) -> tuple[jax.Array, Operand | None]:
    """The scales and zero points, with the operand's sizes along all axes but the `kept` ones."""
    others = tuple(axis for axis in range(operand.ndim) if axis not in kept)
    shape = [(operand.scale if i in kept else operand).shape[i] for i in range(operand.ndim)]
    if operand.scale.shape == tuple(shape):
        return operand.scale, operand.stored_zero_point
    return jax.tree.map(
        lambda per_block: jnp.broadcast_to(operand.repeated(per_block, others), shape),
        (operand.scale, operand.zero_point),
    )


def _in_kernel_type(name: str, operand: Operand, spec: Spec) -> Operand:
    values = values_of(operand)
    if isinstance(values, SparseMatrix):
        is_narrow_float = is_inexact(values.dtype) and bits_of(values.dtype) <= 8
        if is_narrow_float and _number_type(values) not in OPERAND_TYPES:
            with extra_pass(f"{name} is copied: converted to bfloat16"):
                operand = _with_values(operand, values.astype(jnp.bfloat16))
        elif not values.has_native_blocks:
            with extra_pass(f"{name} is laid out anew for its type, as `astype` would do once"):
                operand = _with_values(operand, values.astype(values.dtype))
    if _number_type(operand) not in OPERAND_TYPES:
        known = ", ".join(map(str, OPERAND_TYPES))
        raise Unsupported(f"no kernel multiplies {operand.dtype}; they take {known}")
    is_f64 = operand.dtype == jnp.float64 and not isinstance(operand, Quantized)
    if spec.sum_dtype != jnp.float64 or is_f64:
        return operand
    with extra_pass(f"{name} is converted to float64"):
        source = operand if isinstance(operand, SparseMatrix) else todense(operand)
        return source.astype(jnp.float64)


def _fit_to_result(outer: _Side, inner: _Side, result: str) -> tuple[_Side, _Side]:
    """Turns leading free labels into batch labels, if that spares transposing the result."""
    fitted = []
    for side in (inner, outer):
        free = side.free
        while not result.endswith(free):
            free = free[1:]
        if free != side.free and (side.mn_major or not free):
            return outer, inner
        fitted.append(side._replace(free=free))
        result = result.removesuffix(free)
    return fitted[1], fitted[0]


def _merge_batch_axes(
    batch: str, each_batch: list[str], sizes: dict[str, int]
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The extents of as few axes as possible, and every array's strides along them."""
    extents: list[int] = []
    columns: list[list[int]] = []
    for label in batch:
        if sizes[label] == 1:
            continue
        column = [
            prod(sizes[inner] for inner in own.partition(label)[2]) if label in own else 0
            for own in each_batch
        ]
        if columns and columns[-1] == [stride * sizes[label] for stride in column]:
            extents[-1] *= sizes[label]
            columns[-1] = column
        else:
            extents.append(sizes[label])
            columns.append(column)
    if not extents:
        return (1,), [(0,)] * len(each_batch)
    return tuple(extents), list(zip(*columns, strict=True))


def _stack(
    name: str, side: _Side, contracted: str, mn: int, k: int, strides: tuple[int, ...]
) -> tuple[Operand, planned.Operand]:
    values = values_of(side.operand)
    matrices = prod(values.shape) // (mn * k)
    # A single row is contiguous along K either way.
    dense_layout = Layout.MN_MAJOR if side.mn_major and mn > 1 else Layout.K_MAJOR

    def stacked(array: Any, rows: int = mn) -> Any:
        shape = (-1, rows) if dense_layout is Layout.MN_MAJOR else (rows, -1)
        return array.reshape(matrices, *shape)

    if isinstance(values, BlockedMatrix):
        layout = Layout.SPARSE if isinstance(values, SparseMatrix) else Layout.PACKED
        blocks = values.ndim - 2  # the axis of each leaf that runs along K
        values = jax.tree.map(lambda x: x.reshape(matrices, -1, *x.shape[blocks + 1 :]), values)
    else:
        with extra_pass(f"{name} is copied: unpacked"):
            layout = dense_layout
            values = stacked(todense(values) if mn == 1 and _is_transposed(values) else values)
        if _is_transposed(values):
            layout = Layout.K_MAJOR if layout is Layout.MN_MAJOR else Layout.MN_MAJOR
            values = values.mT
    element = BY_NAME[values.dtype.name]
    operand = side.operand
    if not isinstance(operand, Quantized):
        return values, planned.Operand(element, layout, mn, k, strides)

    k_axis = side.labels.index(contracted) if side.mn_major else operand.ndim - 1
    kept, group_rows = {k_axis}, 1
    if side.free:
        row_axis = side.labels.index(side.free[-1])
        rows, block_rows = operand.shape[row_axis], operand.block_shape[row_axis]
        # Where several axes merge into the rows, a short block would come in their midst.
        if rows == mn or rows % block_rows == 0:
            kept, group_rows = {k_axis, row_axis}, block_rows
    with extra_pass(f"the scales of {name} are copied: repeated for each row"):
        sides = _repeated_scales(operand, kept)
    with extra_pass(f"the zero points of {name} are copied: packed anew"):
        in_rows = partial(stacked, rows=ceil_div(mn, group_rows))
        scale, zero_point = jax.tree.map(in_rows, sides, is_leaf=is_nibbles)
        stack = operand.replace(values=values, zero_point=zero_point)
    if _number_type(scale) not in GROUP_SCALE_TYPES:
        with extra_pass(f"the scales of {name} are copied: converted to float32"):
            scale = scale.astype(jnp.float32)
    group_size = operand.block_shape[k_axis]
    if group_size >= k:
        group_size = round_up(k, MAX_INTERVAL_K)  # A lone group then fits every instruction.
    scales = GroupScales(
        BY_NAME[scale.dtype.name], group_size, dense_layout, zero_point is not None, group_rows
    )
    return stack.replace(scale=scale), planned.Operand(element, layout, mn, k, strides, scales)


def output_of(config: Config) -> jax.ShapeDtypeStruct:
    """Partial outputs follow each other along the first axis."""
    problem = config.kernel_problem
    matrix = (problem.n, problem.m) if problem.output_m_major else (problem.m, problem.n)
    shape = (config.partial_outputs * problem.output_matrices, *matrix)
    return jax.ShapeDtypeStruct(shape, problem.output_type.name)


def kernel_buffers(config: Config, inputs: Inputs) -> dict[str, jax.Array]:
    """The inputs that `flatten` returned, as the config reads them and by its launch's names."""
    problem = config.kernel_problem

    def of_operand(role: str, name: str) -> dict[str, jax.Array]:
        operand, given, wanted = (
            getattr(inputs, name),
            getattr(problem, role),
            getattr(config, role),
        )
        values = values_of(operand)
        if isinstance(values, SparseMatrix) and values.padding_matters and config.reads_padding:
            with extra_pass(f"{name} is copied: the padding of its last block is cleared"):
                values = values.with_zero_padding()
        if isinstance(values, Nibbles) and config.reads_gaps and wanted.type == given.type:
            values = replace(values, padding=0)
        buffers = _operand_buffers(role, name, values, given, wanted)
        if given.scales:
            buffer = "scales" if role == "a" else "b_scales"
            buffers |= _scale_buffers(buffer, name, operand, given, wanted)
        return buffers

    roles = "ba" if problem.swap_ab else "ab"
    buffers = of_operand(roles[0], "a") | of_operand(roles[1], "b")
    if inputs.up is not None:
        buffers |= {f"up_{name}": array for name, array in of_operand("a", "up").items()}
    if inputs.groups:
        buffers |= {"group_sizes": inputs.groups.sizes, "group_numbers": inputs.groups.numbers}
    return buffers | {f"term{i}": inputs.terms[i] for i in range(len(problem.terms))}


def _scale_buffers(
    buffer: str, name: str, operand: Quantized, given: planned.Operand, wanted: planned.Operand
) -> dict[str, jax.Array]:
    """A config may want another type or layout of scales, or one for each row."""
    have, want = given.scales, wanted.scales
    assert have and want

    def copy(change: str) -> Any:
        return extra_pass(f"the scales of {name} are copied: {change}")

    def laid_out(array: Any) -> Any:
        if want.group_rows != have.group_rows:
            axis = 1 if have.layout is Layout.K_MAJOR else 2
            with copy("repeated for each row"):
                array = jnp.repeat(todense(array), have.group_rows, axis)
                array = lax.slice_in_dim(array, 0, given.mn, axis=axis)
        with copy("transposed"):
            return array if want.layout is have.layout else array.mT

    scale = laid_out(operand.scale)
    with copy(f"converted to {want.type.name}"):
        buffers = {buffer: scale.astype(want.type.name)}
    if have.has_zero_points:
        zero_point = laid_out(operand.stored_zero_point)
        with extra_pass(f"the zero points of {name} are copied: packed anew"):
            buffers["zero_points"] = _contiguous(zero_point)
    return buffers


def _operand_buffers(
    buffer: str, name: str, values: Any, given: planned.Operand, wanted: planned.Operand
) -> dict[str, jax.Array]:
    def copy(change: str) -> Any:
        return extra_pass(f"{name} is copied: {change}")

    layout = given.layout
    if layout.blocked and not wanted.layout.blocked:
        layout = Layout.K_MAJOR if values.axis == -1 else Layout.MN_MAJOR
        with copy("unpacked"):
            values = values.todense()
    elif isinstance(values, Nibbles) and not values.is_contiguous:
        with copy("packed anew, without the gap after each row"):
            values = values.todense()
    if wanted.parts > 1:
        with copy(f"split into {wanted.parts} bfloat16 parts"):
            values = _bf16_parts(todense(values), wanted.parts)
    elif values.dtype.name != wanted.type.name:
        with copy(f"converted to {wanted.type.name}"):
            values = (todense(values) if is_nibbles(values) else values).astype(wanted.type.name)
    if layout is not wanted.layout:
        with copy("transposed"):
            values = todense(values).mT

    if wanted.layout is Layout.K_MAJOR:
        with copy(f"padded from {given.k} to {wanted.k} along the contracted axis"):
            return {buffer: _padded(values, -1, wanted.k)}
    padded = "its indices padded" if wanted.pads_only_metadata else "padded"
    with copy(f"{padded} from {given.mn} to {wanted.mn} along the free axis"):
        if wanted.layout is Layout.MN_MAJOR:
            return {buffer: _padded(values, -1, wanted.mn)}
        value_rows = given.mn if wanted.pads_only_metadata else wanted.mn
        buffers = {buffer: _padded(values.blocks, 2, value_rows)}
        if wanted.sparse:
            buffers["metadata"] = _padded(values.indices, 2, wanted.mn)
        return buffers


# Under jit, the products that get tokens of one shape share a trace and a lowering.
@partial(jax.jit, static_argnums=1)
def _bf16_parts(array: jax.Array, count: int) -> jax.Array:
    """As [matrix, part, ...]. It mirrors take_part of csrc/device/common/conversion.cuh."""
    max_bf16 = np.float32(jnp.finfo(jnp.bfloat16).max)
    rest = lax.expand_dims(array.astype(jnp.float32), [1])
    parts: list[jax.Array] = []
    for number in range(count):
        # lax's own functions trace several times as fast as those of jnp.
        part = rest = lax.sub(rest, parts[-1]) if parts else rest
        # Two parts must not add up to 2^128. Where there is a third, it takes the excess back.
        if number == 0 or count == 2:
            largest = max_bf16 / 256 if number else max_bf16
            part = lax.select(lax.is_finite(rest), lax.clamp(-largest, rest, largest), rest)
        # XLA may drop a conversion to bf16 and back as excess precision, but not this.
        parts.append(lax.reduce_precision(part, exponent_bits=8, mantissa_bits=7))
    return lax.concatenate(parts, 1).astype(jnp.bfloat16)


def _contiguous(array: Operand) -> jax.Array:
    """A kernel gets the bytes of 4-bit values as they are, if those are in order and gapless."""
    return array.data if isinstance(array, Nibbles) and array.is_contiguous else todense(array)


def _padded(array: Operand, axis: int, size: int) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(todense(array), widths) if size > array.shape[axis] else _contiguous(array)
