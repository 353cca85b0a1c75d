"""The products that users call."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_mma.arrays.base import StructuredMatrix
from jax_mma.arrays.quantized import as_operand
from jax_mma.explanation import Explanation, explain_traced
from jax_mma.isa.target import target_named
from jax_mma.ops.arguments import Options, matmul_labels, terms_of
from jax_mma.ops.dispatch import run_matmul
from jax_mma.ops.dot_general import multiply_like_lax
from jax_mma.ops.product import multiply
from jax_mma.runtime.device import Device, current_device

MatrixLike = ArrayLike | StructuredMatrix


def matmul(
    a: MatrixLike,
    b: MatrixLike,
    *,
    bias: ArrayLike | None = None,
    activation: Callable[[jax.Array], jax.Array] | None = None,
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
    return run_matmul(*_accepted(a, b, options), terms_of(bias, c, alpha, beta), options)


def _accepted(a: Any, b: Any, options: Options) -> tuple[Any, Any]:
    """jit takes neither lists nor, in JAX 0.10, 6-bit NumPy arrays."""
    if not isinstance(a, jax.Array):
        a = as_operand(a, -2 if options.transpose_a else -1)
    if not isinstance(b, jax.Array):
        b = as_operand(b, -1 if options.transpose_b else -2)
    return a, b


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
    return multiply_like_lax(*_accepted(lhs, rhs, options), _hashable(dimension_numbers), options)


def _hashable(dimension_numbers: Any) -> Any:
    return tuple(tuple(tuple(map(int, axes)) for axes in pair) for pair in dimension_numbers)


def explain(
    a: Any,
    b: Any,
    *,
    target: str | None = None,
    dimension_numbers: lax.DotDimensionNumbers | None = None,
    bias: Any = None,
    c: Any = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    **options: Any,
) -> Explanation:
    """Says how `matmul(a, b, ...)` would run on `target`, by default the current device.

    It takes arrays or the results of `jax.eval_shape`, runs nothing, and needs no GPU. For a
    sharded product, pass the shapes that one device holds. With `dimension_numbers`, it explains
    `dot_general`.
    """
    if unknown := sorted(set(options) - set(Options._fields)):
        raise TypeError(
            f"explain takes the options of matmul, and {unknown[0]!r} is not one of them."
        )
    checked, terms = Options(**options).checked(), terms_of(bias, c, alpha, beta)
    only_for_matmul = terms or options.keys() & {"activation", "transpose_a", "transpose_b"}
    if dimension_numbers is not None and only_for_matmul:
        raise TypeError("dot_general has no epilogue and no transposes. Leave those out.")
    device = current_device()
    if target is not None and target != device.target.name:
        device = Device(target_named(target))

    def product(a: Any, b: Any, terms: dict[str, Any]) -> jax.Array:
        if dimension_numbers is not None:
            return multiply_like_lax(a, b, _hashable(dimension_numbers), checked)
        return multiply(*matmul_labels(a, b, checked), terms, checked)

    arguments = (*_accepted(a, b, checked), terms)
    call = jax.make_jaxpr(product)(*jax.tree.map(_unsharded, arguments))
    asked = checked.backend == "xla"
    why_xla = 'backend="xla" was asked for.' if asked else "Only lax.dot_general has these types."
    return explain_traced(call, device, why_xla)


def _unsharded(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type)
