"""The products that users call."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_mma.arrays.base import StructuredMatrix
from jax_mma.arrays.quantized import as_operand
from jax_mma.explanation import Explanation, explain_traced
from jax_mma.isa.target import target_named
from jax_mma.ops.arguments import Options, matmul_labels, terms_of
from jax_mma.ops.dispatch import run_matmul, run_ragged_dot
from jax_mma.ops.dot_general import multiply_like_lax
from jax_mma.ops.gate import matmul_gated
from jax_mma.ops.product import multiply
from jax_mma.ops.ragged_dot import check_offset, multiply_ragged
from jax_mma.runtime.device import Device, current_device

MatrixLike = ArrayLike | StructuredMatrix
_Item = TypeVar("_Item")
Pair = tuple[_Item, _Item]


def matmul(
    a: MatrixLike,
    b: MatrixLike | Pair[MatrixLike],
    *,
    bias: ArrayLike | Pair[ArrayLike | None] | None = None,
    activation: Callable[..., jax.Array] | None = None,
    c: ArrayLike | None = None,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None = None,
    backend: str = "auto",
    instruction: str | None = None,
) -> jax.Array:
    """Computes `activation(alpha * op(a) @ op(b) + beta * c + bias)`, and rounds once, at the end.

    Shapes and broadcasting follow `jnp.matmul`.

    Args:
      a, b: Arrays, `SparseMatrix` or `Quantized`. One may be sparse, along the contracted axis.
        `b` may be a gate's pair of weights, of one shape and format. `activation` then takes the
        sums of both, `bias` is a pair, and one kernel writes only the result.
      bias, c: Arrays that broadcast against the result. With `beta == 0`, `c` is ignored.
      activation: Any JAX function. An elementwise one runs inside the kernel.
      alpha, beta: Numbers, which may be traced.
      transpose_a, transpose_b: Whether `op` swaps the operand's last two axes.
      precision: As for `jnp.matmul`. The result is never less accurate than this asks.
      preferred_element_type: The result's type. Integers and fp8 saturate. The default follows
        `jnp.matmul`, except that types of 8 bits or fewer give int32 or float32.
      out_sharding: The result's sharding on a mesh with Explicit axes.
      backend: "mma" for our kernel or an error, "xla" for plain JAX, or "auto" for the better one.
      instruction: Pins the matrix instruction, by its name in `jax_mma.isa` or by its shape.
    """
    options = Options(
        activation,
        transpose_a,
        transpose_b,
        precision,
        preferred_element_type,
        out_sharding,
        backend,
        instruction,
    ).checked()
    a, b = _accepted(a, b, options)
    return run_matmul(a, b, terms_of(bias, c, alpha, beta, is_gate=isinstance(b, tuple)), options)


def _accepted(a: Any, b: Any, options: Options) -> tuple[Any, Any]:
    """jit takes neither lists nor, in JAX 0.10, 6-bit NumPy arrays. Only a pair stays a tuple."""
    if not isinstance(a, jax.Array):
        a = as_operand(a, -2 if options.transpose_a else -1)
    if isinstance(b, jax.Array):
        return a, b
    axis = -1 if options.transpose_b else -2
    if isinstance(b, tuple) and len(b) == 2 and all(getattr(each, "ndim", 0) > 1 for each in b):
        return a, tuple(as_operand(each, axis) for each in b)
    return a, as_operand(b, axis)


StructuredMatrix.product = matmul


def dot_general(
    lhs: MatrixLike,
    rhs: MatrixLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None = None,
) -> jax.Array:
    """A drop-in for `lax.dot_general`, with its result types and its integer wrap-around.

    It also takes sparse and quantized operands, and then has `matmul`'s result types.
    """
    options = Options(
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    ).checked()
    lhs, rhs = _accepted(lhs, rhs, options)
    if isinstance(rhs, tuple):
        raise TypeError("dot_general takes no pair of weights. Use matmul for a gate.")
    return multiply_like_lax(lhs, rhs, _hashable(dimension_numbers), options)


def ragged_dot(
    lhs: MatrixLike,
    rhs: MatrixLike | Pair[MatrixLike],
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None = None,
    *,
    bias: ArrayLike | Pair[ArrayLike | None] | None = None,
    activation: Callable[..., jax.Array] | None = None,
    backend: str = "auto",
) -> jax.Array:
    """A drop-in for `lax.ragged_dot`: multiplies each run of rows by its own matrix.

    Rows of no group are zero, and NaN in one group's rows or weights stays in that group.

    Args:
      lhs: The tokens, as [M, K], sorted by group.
      rhs: The experts, as [groups, K, N]: an array, a compressed matrix, or a gate's pair of them.
      group_sizes: How many rows each group has. They are read only on the device. A negative size
        counts as zero, and rows past the end of `lhs` are cut off.
      group_offset: If `rhs` holds only some of the groups that `group_sizes` lists, the number of
        the first. The rows of the others are zero.
      bias: As [groups, N], for the groups that `rhs` holds.
      precision, preferred_element_type, out_sharding, activation, backend: As for `matmul`.
    """
    options = Options(
        activation,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
        backend=backend,
    ).checked()
    lhs, rhs = _accepted(lhs, rhs, options)
    terms = terms_of(bias, None, 1, 1, is_gate=isinstance(rhs, tuple))
    groups = _accepted_groups(group_sizes, group_offset, rhs)
    return run_ragged_dot(lhs, rhs, *groups, terms, options=options)


def _accepted_groups(sizes: Any, offset: Any, rhs: Any) -> tuple[Any, Any]:
    sizes = as_operand(sizes)
    check_offset(offset, sizes, rhs)
    return sizes, None if offset is None else as_operand(offset)


def _hashable(dimension_numbers: Any) -> Any:
    return tuple(tuple(tuple(map(int, axes)) for axes in pair) for pair in dimension_numbers)


def explain(
    a: Any,
    b: Any,
    *,
    target: str | None = None,
    dimension_numbers: lax.DotDimensionNumbers | None = None,
    group_sizes: Any = None,
    group_offset: Any = None,
    bias: Any = None,
    c: Any = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    **options: Any,
) -> Explanation:
    """Says how `matmul(a, b, ...)` would run on `target`, by default the current device.

    It takes arrays or the results of `jax.eval_shape`, runs nothing, and needs no GPU. For a
    sharded product, pass the shapes that one device holds. With `dimension_numbers`, it explains
    `dot_general`, and with `group_sizes` it explains `ragged_dot`.
    """
    if unknown := sorted(set(options) - set(Options._fields)):
        raise TypeError(
            f"explain takes the options of matmul, and {unknown[0]!r} is not one of them."
        )
    checked = Options(**options).checked()
    a, b = _accepted(a, b, checked)
    terms = terms_of(bias, c, alpha, beta, is_gate=isinstance(b, tuple))
    has_epilogue = terms or "activation" in options or isinstance(b, tuple)
    transposes = options.keys() & {"transpose_a", "transpose_b"}
    if dimension_numbers is not None and (has_epilogue or transposes or group_sizes is not None):
        raise TypeError("dot_general has no epilogue and no transposes. Leave those out.")
    if group_sizes is not None and (transposes or terms.keys() - {"bias", "up_bias"}):
        raise TypeError("ragged_dot has no transposes, alpha or c. Leave those out.")
    groups = None if group_sizes is None else _accepted_groups(group_sizes, group_offset, b)
    device = current_device()
    if target is not None and target != device.target.name:
        device = Device(target_named(target))

    def product(a: Any, b: Any, terms: dict[str, Any], groups: Any) -> jax.Array:
        if dimension_numbers is not None:
            return multiply_like_lax(a, b, _hashable(dimension_numbers), checked)
        if groups is not None:
            return multiply_ragged(a, b, groups[0], groups[1], terms, checked)
        if isinstance(b, tuple):
            return matmul_gated(a, b, terms, checked)
        return multiply(*matmul_labels(a, b, checked), terms, checked)

    arguments = (a, b, terms, groups)
    call = jax.make_jaxpr(product)(*jax.tree.map(_unsharded, arguments))
    asked = checked.backend == "xla"
    why_xla = 'backend="xla" was asked for.' if asked else "Only lax.dot_general has these types."
    return explain_traced(call, device, why_xla)


def _unsharded(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type)
