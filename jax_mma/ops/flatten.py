"""Reduces labelled axes to stacks of matrices, by reshapes wherever the memory order allows."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mma.arrays.base import Operand, todense
from jax_mma.arrays.blocked import BlockedMatrix
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.isa import dtypes
from jax_mma.isa.dtypes import NumberType
from jax_mma.ops.spec import Inputs, Spec, align
from jax_mma.plan import problem as planned
from jax_mma.plan.expression import identity
from jax_mma.plan.problem import GroupScales, Layout, Problem, Term, Unsupported


@dataclass(frozen=True)
class Flat:
    """Each operand of `inputs` has one batch axis, and the layout that `problem` states."""

    problem: Problem
    inputs: Inputs
    names: tuple[str, str]  # what the caller knows problem.a and problem.b as
    restore: Callable[[jax.Array], jax.Array]  # from [batch, a, b] to the result's axes
    passes: list[str]


class _Side(NamedTuple):
    """An operand whose labels end with `free` and the contracted ones, in either order."""

    name: str
    operand: Operand
    labels: str
    free: str
    transposed: bool  # the contracted labels come first


def flatten(spec: Spec, inputs: Inputs) -> Flat:
    """Raises Unsupported for types that no kernel has."""
    labels = spec.labels
    sizes = labels.sizes(inputs)
    passes: list[str] = []
    inputs = _with_kernel_types(spec, inputs, passes)

    def size(group: str) -> int:
        return prod(sizes[label] for label in group)

    first = _side("a", inputs.a, labels.a, inputs.b, labels.b, labels.contracted, passes)
    second = _side("b", inputs.b, labels.b, inputs.a, labels.a, labels.contracted, passes)
    if labels.result and labels.result[-1] in first.free:
        first, second = second, first
    first, second = _fit_to_result(first, second, labels.result)

    batch = "".join(label for label in labels.result if label not in first.free + second.free)
    order = batch + first.free + second.free
    if [label for label in order if sizes[label] > 1] != [
        label for label in labels.result if sizes[label] > 1
    ]:
        passes.append("the result is transposed")

    terms, term_labels = [], []
    for term, own in zip(inputs.terms, labels.terms, strict=True):
        # A term varies along a whole side of the matrix or not at all.
        sides = [side.free for side in (first, second) if size(_common(side.free, own)) > 1]
        wanted = _common(batch, own) + "".join(sides)
        if size(wanted) > size(own):
            passes.append("a term that varies along only some of the token axes is broadcast")
        whole = _common(order, own + wanted)
        terms.append(jnp.broadcast_to(align(term, own, whole), [sizes[label] for label in whole]))
        term_labels.append(wanted)
    terms = [_readable_term(term, spec, passes) for term in terms]

    each_batch = [_common(own, batch) for own in (first.labels, second.labels, *term_labels)]
    extents, strides = _merge_batch_axes(batch, each_batch, sizes)
    a, b = (
        _stack(side, size(own), size(side.free), size(labels.contracted), side_strides, passes)
        for side, own, side_strides in zip((first, second), each_batch, strides, strict=False)
    )
    epilogue = spec.epilogue or identity(spec.sum_dtype.name)
    result_type = dtypes.BY_NAME.get(spec.result_dtype.name)
    if result_type not in dtypes.RESULT_TYPES or (result_type == dtypes.F64) != (
        epilogue[-1].type == "float64"
    ):
        passes.append(f"the result is converted from {epilogue[-1].type} to {spec.result_dtype}")
        result_type = dtypes.BY_NAME[epilogue[-1].type]

    problem = Problem(
        a[1],
        b[1],
        size(labels.contracted),
        extents,
        tuple(
            Term(
                _number_type(term),
                bool(_common(own, first.free)),
                bool(_common(own, second.free)),
                each,
            )
            for term, own, each in zip(terms, term_labels, strides[2:], strict=True)
        ),
        epilogue,
        result_type,
        spec.options.precision,
    )

    def restore(result: jax.Array) -> jax.Array:
        return align(result.reshape([sizes[label] for label in order]), order, labels.result)

    return Flat(
        problem, Inputs(a[0], b[0], tuple(terms)), (first.name, second.name), restore, passes
    )


def _with_kernel_types(spec: Spec, inputs: Inputs, passes: list[str]) -> Inputs:
    if spec.sum_dtype not in (jnp.float32, jnp.float64, jnp.int32):
        raise Unsupported(
            f"no kernel sums in {spec.sum_dtype}; they sum in float32, float64 or int32"
        )
    operands = [inputs.a, inputs.b]
    for side, operand in enumerate(operands):
        if dtypes.BY_NAME.get(operand.dtype.name) not in dtypes.OPERAND_TYPES:
            known = ", ".join(map(str, dtypes.OPERAND_TYPES))
            raise Unsupported(f"no kernel multiplies {operand.dtype}; they take {known}")
        if spec.sum_dtype == jnp.float64 and (
            operand.dtype != jnp.float64 or isinstance(operand, Quantized)
        ):
            passes.append(f"{'ab'[side]} is converted to float64")
            source = operand if isinstance(operand, SparseMatrix) else todense(operand)
            operands[side] = source.astype(jnp.float64)
    return Inputs(operands[0], operands[1], inputs.terms)


def _number_type(array: Operand) -> NumberType:
    return dtypes.BY_NAME[array.dtype.name]


def _common(labels: str, others: str) -> str:
    return "".join(label for label in labels if label in others)


def _suffix(labels: str, keeps: Callable[[str], bool]) -> str:
    return "".join(takewhile(keeps, labels[::-1]))[::-1]


def _side(
    name: str,
    operand: Operand,
    labels: str,
    other: Operand,
    other_labels: str,
    contracted: str,
    passes: list[str],
) -> _Side:
    def is_free(label: str) -> bool:
        return label not in other_labels

    operand = _readable_operand(name, operand, labels, other, contracted, is_free, passes)
    if isinstance(values_of(operand), BlockedMatrix):
        return _Side(
            name, operand, labels, labels[-2:].replace(contracted, ""), labels[-2] == contracted
        )

    free = _suffix(labels, is_free)
    if free and labels.removesuffix(free).endswith(contracted):
        return _Side(name, operand, labels, free, True)
    if not labels.endswith(contracted):
        passes.append(f"{name} is transposed")
        moved = "".join(sorted(labels, key=lambda label: (contracted.find(label), is_free(label))))
        operand = jax.tree.map(lambda leaf: align(leaf, labels, moved), operand)
        labels = moved
    return _Side(name, operand, labels, _suffix(labels.removesuffix(contracted), is_free), False)


def values_of(operand: Operand) -> Any:
    return operand.values if isinstance(operand, Quantized) else operand


def with_values(operand: Operand, values: Operand) -> Operand:
    return Quantized(values, operand.scale) if isinstance(operand, Quantized) else values  # type: ignore[arg-type]


def _readable_operand(
    name: str,
    operand: Operand,
    labels: str,
    other: Operand,
    contracted: str,
    is_free: Callable[[str], bool],
    passes: list[str],
) -> Operand:
    """Kernels read blocks and groups only along K, and a backward product has them across."""
    if isinstance(operand, Quantized):
        counts = zip(labels, operand.shape, operand.scale.shape, strict=True)
        if "".join(label for label, size, count in counts if size != count) != contracted:
            passes.append(f"{name} is dequantized")
            return operand.todense().astype(
                jnp.bfloat16 if other.dtype == jnp.bfloat16 else jnp.float32
            )
    values = values_of(operand)
    if isinstance(values, BlockedMatrix):
        if labels[values.axis] != contracted or not is_free(labels[-3 - values.axis]):
            passes.append(f"{name} is expanded")
            return with_values(operand, todense(values))
        if isinstance(values, SparseMatrix) and not values.has_native_blocks:
            passes.append(f"{name} is laid out anew for its type, as `astype` would do once")
            return with_values(operand, values.astype(values.dtype))
        if values.padding_matters:
            passes.append(f"{name} is copied: the padding of its last block is cleared")
            return with_values(operand, values.with_zero_padding())
    return operand


def _fit_to_result(first: _Side, second: _Side, result: str) -> tuple[_Side, _Side]:
    """Turns leading free labels into batch labels, if that spares transposing the result."""
    fitted = []
    for side in (second, first):
        free = side.free
        while not result.endswith(free):
            free = free[1:]
        if free != side.free and (side.transposed or not free):
            return first, second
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
    side: _Side, matrices: int, extent: int, depth: int, strides: tuple[int, ...], passes: list[str]
) -> tuple[Operand, planned.Operand]:
    values = values_of(side.operand)
    # A single row or token is contiguous along the depth either way.
    transposed = side.transposed and extent > 1
    dense_layout = Layout.TRANSPOSED if transposed else Layout.DEPTH_MAJOR

    def stacked(array: jax.Array, depth: int) -> jax.Array:
        return array.reshape(matrices, *((depth, extent) if transposed else (extent, depth)))

    if isinstance(values, BlockedMatrix):
        layout = Layout.SPARSE if isinstance(values, SparseMatrix) else Layout.PACKED
        batch_axes = values.ndim - 2
        values = jax.tree.map(lambda leaf: leaf.reshape(matrices, *leaf.shape[batch_axes:]), values)
    else:
        layout, values = dense_layout, stacked(values, depth)

    if not isinstance(side.operand, Quantized):
        return values, planned.Operand(_number_type(values), layout, extent, strides)
    groups = side.operand.scale.size // (matrices * extent)
    scale = stacked(side.operand.scale, groups)
    if dtypes.BY_NAME.get(scale.dtype.name) not in dtypes.TERM_TYPES:
        passes.append(f"the scales of {side.name} are converted to float32")
        scale = scale.astype(jnp.float32)
    scales = GroupScales(_number_type(scale), depth // groups, dense_layout)
    operand = side.operand.replace(values=values, scale=scale)
    return operand, planned.Operand(_number_type(values), layout, extent, strides, scales)


def _readable_term(term: jax.Array, spec: Spec, passes: list[str]) -> jax.Array:
    if dtypes.BY_NAME.get(term.dtype.name) in dtypes.TERM_TYPES:
        return term
    passes.append(f"a {term.dtype} term is converted to {spec.epilogue[0].type}")
    return term.astype(spec.epilogue[0].type)
