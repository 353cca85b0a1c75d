"""Checks the arguments of a product, and labels their axes."""

from collections.abc import Callable
from string import ascii_lowercase
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_mma.arrays.base import Operand, StructuredMatrix
from jax_mma.arrays.quantized import as_operand
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.arrays.view import NeedsExpanding
from jax_mma.ops.dtypes import has_x64
from jax_mma.ops.epilogue import Activation
from jax_mma.ops.sharding import mesh_of
from jax_mma.ops.spec import Labels, values_of, without_unit_axes

_BACKENDS = ("auto", "mma", "xla")


class Options(NamedTuple):
    """The arguments of matmul that are not arrays."""

    activation: Activation | None = None
    transpose_a: bool = False
    transpose_b: bool = False
    precision: Any = None
    preferred_element_type: Any = None
    out_sharding: Any = None
    backend: str = "auto"
    instruction: str | None = None

    @property
    def needs_kernel(self) -> bool:
        return self.backend == "mma" or self.instruction is not None

    def checked(self) -> "Options":
        """Raises if an option is wrong, and otherwise returns them in a form that jit can hash."""
        if self.activation is not None and not callable(self.activation):
            raise TypeError(
                f"activation must be a function such as jax.nn.gelu, not {self.activation!r}."
            )
        if self.backend not in _BACKENDS:
            raise ValueError(f"Unknown backend {self.backend!r}. Use one of {_BACKENDS}.")
        if not isinstance(self.instruction, str | None):
            raise TypeError("instruction must be a string. For an Instruction, pass its `.name`.")
        if self.instruction is not None and self.backend == "xla":
            raise ValueError('backend="xla" cannot honour `instruction`. Leave out one of them.')
        if isinstance(self.precision, list):
            return self._replace(precision=tuple(self.precision))
        return self


def terms_of(bias: Any, c: Any, alpha: Any, beta: Any, *, is_gate: bool = False) -> dict[str, Any]:
    """The terms that take part, by the names that Epilogue knows."""
    if is_gate and bias is not None:
        if not isinstance(bias, tuple | list) or len(bias) != 2:
            raise TypeError(
                "A pair of weights takes a pair of biases. Pass `(gate_bias, up_bias)`."
            )
        up_terms = {} if bias[1] is None else {"up_bias": _addend(bias[1])}
        return terms_of(bias[0], c, alpha, beta) | up_terms
    terms = {}
    if not _is_number(alpha, 1):
        terms["alpha"] = _factor(alpha)
    if c is not None and not _is_number(beta, 0):
        terms["c"] = _addend(c)
        if not _is_number(beta, 1):
            terms["beta"] = _factor(beta)
    if bias is not None:
        terms["bias"] = _addend(bias)
    return terms


def _is_number(value: Any, number: int) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and bool(value == number)


def _factor(value: Any) -> Any:
    """A whole number becomes an int, so integer sums stay exact."""
    if isinstance(value, int | np.integer):
        fits = abs(int(value)) < 2 ** (63 if has_x64() else 31)
        return _addend(int(value)) if fits else float(value)
    if isinstance(value, float | np.floating):
        return int(value) if value.is_integer() and abs(int(value)) < 2**31 else float(value)
    return value


def _addend(value: Any) -> Any:
    """Gives a Python int of over 32 bits a type, or JAX would cut it to that of the sums."""
    is_wide = isinstance(value, int) and not -(2**31) <= value < 2**31
    return np.int64(value) if is_wide and has_x64() else value


def matmul_labels(a: Any, b: Any, options: Options) -> tuple[Operand, Operand, Labels]:
    """Labels the axes as `jnp.matmul` pairs them."""
    a, b = as_operand(a), as_operand(b)
    described = f"a{list(a.shape)}{'.mT' if options.transpose_a else ''} @ "
    described += f"b{list(b.shape)}{'.mT' if options.transpose_b else ''}"
    if getattr(a, "fold", None) or getattr(b, "fold", None):
        raise ValueError(
            f"{described} contracts one of the last two axes, but a weight is compressed along "
            "others. Multiply it with dot_general, or call jnp.einsum under jax_mma.rewrite."
        )
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(
            f"Cannot multiply {described}: an operand is a scalar. Use `*` or `alpha`."
        )
    a_matrix = "K" if a.ndim == 1 else "KM" if options.transpose_a else "MK"
    b_matrix = "K" if b.ndim == 1 else "NK" if options.transpose_b else "KN"
    a_k = a.shape[a_matrix.index("K") - len(a_matrix)]
    b_k = b.shape[b_matrix.index("K") - len(b_matrix)]
    if a_k != b_k:
        raise ValueError(
            f"Cannot multiply {described}: the contracted sizes {a_k} and {b_k} differ. "
            "For an [out, in] weight, pass its `.T` or transpose_b=True."
        )
    try:
        batch_shape = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(
            f"Cannot multiply {described}: the batch axes do not broadcast. Make them equal or 1."
        ) from None

    batch = ascii_lowercase[: len(batch_shape)]
    a, a_batch = _without_broadcast_axes(a, batch, batch_shape)
    b, b_batch = _without_broadcast_axes(b, batch, batch_shape)
    result = batch + a_matrix.replace("K", "") + b_matrix.replace("K", "")
    return a, b, Labels(a_batch + a_matrix, b_batch + b_matrix, result)


def _without_broadcast_axes(
    operand: Operand, batch: str, batch_shape: tuple[int, ...]
) -> tuple[Operand, str]:
    """Drops the batch axes of size 1 along which the operand repeats, so nothing is copied."""
    own_shape = operand.shape[:-2]
    skipped = len(batch) - len(own_shape)
    repeated = [axis for axis, size in enumerate(own_shape) if size != batch_shape[skipped + axis]]
    if repeated:
        operand = jax.tree.map(
            lambda leaf: jnp.squeeze(leaf, [axis for axis in repeated if axis < leaf.ndim]), operand
        )
    return operand, "".join(
        label for axis, label in enumerate(batch[skipped:]) if axis not in repeated
    )


def check_sparse_operands(a: Operand, b: Operand, labels: Labels) -> None:
    stored = [values_of(a), values_of(b)]
    if all(isinstance(each, SparseMatrix) for each in stored):
        raise ValueError("Only one operand can be sparse. Call `.todense()` on the smaller one.")
    for name, operand, own in zip("ab", stored, (labels.a, labels.b), strict=True):
        if not isinstance(operand, SparseMatrix):
            continue
        if own[operand.axis] not in labels.contracted:
            raise NeedsExpanding(
                f"Operand {name} of shape {operand.shape} is sparse along axis {operand.axis}, "
                f"which is not the contracted one. Prune it with axis={-3 - operand.axis}, or "
                "transpose it."
            )
        operand.check_leaves()


def labelled_term(
    name: str, term: Any, labels: str, shape: tuple[int, ...]
) -> tuple[jax.Array, str]:
    if isinstance(term, StructuredMatrix):
        raise TypeError(f"{name} must be an array. Call `.todense()` on it.")
    term = jnp.asarray(term)
    trailing = shape[len(shape) - term.ndim :]
    if term.ndim > len(shape) or any(
        size not in (1, full) for size, full in zip(term.shape, trailing, strict=True)
    ):
        raise ValueError(
            f"{name} of shape {term.shape} does not broadcast to the result's shape {shape}. Give "
            "it the result's trailing sizes, with 1 along the axes where it is constant."
        )
    return without_unit_axes(term, labels[len(labels) - term.ndim :], labels)


def explicit_spec(
    out_sharding: Any, operands: tuple[Operand, Operand], ndim: int
) -> PartitionSpec | None:
    if out_sharding is None:
        return None
    spec = out_sharding.spec if isinstance(out_sharding, NamedSharding) else out_sharding
    mesh = mesh_of([jax.typeof(leaf) for leaf in jax.tree.leaves(operands)])
    if not isinstance(spec, PartitionSpec) or len(spec) > ndim or spec.unreduced or spec.reduced:
        raise ValueError(
            f"out_sharding must be a NamedSharding or PartitionSpec over the result's {ndim} axes, "
            f"with none unreduced, but it is {out_sharding!r}."
        )
    unknown = set(jax.tree.leaves(tuple(spec))) - set(mesh.explicit_axes)
    if unknown:
        raise ValueError(
            f"out_sharding names {sorted(unknown)}, which are not Explicit axes of the current "
            "mesh. Use jax.set_mesh, or for Auto axes jax.lax.with_sharding_constraint on the "
            "result."
        )
    return spec if mesh.explicit_axes else None


def belongs_to(module: ModuleType, function: Callable[..., Any]) -> bool:
    return getattr(module, getattr(function, "__name__", ""), None) is function
