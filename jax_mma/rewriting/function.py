"""The function that users get: it marks their weights, and hands back results and state."""

import operator
from collections.abc import Callable
from functools import partial, wraps
from inspect import ismethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial, keystr
from jax.typing import DTypeLike

from jax_mma.arrays.base import StructuredMatrix, bits_of
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.rewriting import state
from jax_mma.rewriting.interpreter import Interpreter
from jax_mma.rewriting.weight import Path, Weight, is_weight, is_wide_float


def rewrite(f: Callable[..., Any], *, dtype: DTypeLike | None = None) -> Callable[..., Any]:
    """Lets `f`, which was written for dense arrays, take compressed matrices among its arguments.

    Each product and row lookup that uses one runs on it as it is stored, and a bias and an
    elementwise activation that follow a product are fused into it. An operation that would have to
    expand a weight raises. `f` is traced, as under `jax.jit`. If it sets attributes of an object
    among its arguments, as NNX modules do, the caller's object gets them too.

    Args:
      f: Any JAX function, such as a Flax model's `apply`. It may hold weights itself, as an NNX or
        Equinox module, a method of one, or a `functools.partial` does.
      dtype: The float type in which `f` sees quantized weights. By default that is the type of the
        float arrays beside them if all have one of 16 bits, and otherwise a weakly typed float32.
    """
    if not callable(f):
        raise TypeError(
            f"rewrite takes a function, not {type(f).__name__}. Call `rewrite(f)(*args)`."
        )
    if dtype is not None and not is_wide_float(dtype):
        raise ValueError(
            f"dtype={dtype} is no float of 16 bits or more. Name the model's own type."
        )

    @wraps(f, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        call = (_as_pytree(f), args, kwargs)
        as_weight = partial(_as_weight, dtype or _type_of_model([call[0], *args, *kwargs.values()]))
        marked = jax.tree.map_with_path(as_weight, call, is_leaf=_is_matrix)
        try:
            outcome = Interpreter().call(_result_and_changes, *marked)
        except TypeError as error:
            if dtype is None and "float32" in str(error) and "float16" in str(error):
                error.add_note(
                    "If a quantized weight has the wrong type here, pass rewrite `dtype`."
                )
            raise
        result, changes = jax.tree.map(_as_result, outcome, is_leaf=is_weight)
        state.apply_changes(call, changes)
        return result

    return rewritten


def _as_pytree(f: Callable[..., Any]) -> Any:
    if ismethod(f):
        return Partial(f.__func__, f.__self__)
    if isinstance(f, partial):
        return Partial(operator.call, _as_pytree(f.func), *f.args, **f.keywords)
    return f


def _result_and_changes(f: Any, args: Any, kwargs: Any) -> tuple[Any, state.Changes]:
    objects = list(state.objects_in((f, args, kwargs)))
    return f(*args, **kwargs), state.changes_since(objects)


def _type_of_model(arguments: list[Any]) -> DTypeLike | None:
    """The one 16-bit type of the floats in the arguments that hold weights, or else in all."""
    each_leaves = [jax.tree.leaves(argument, is_leaf=_is_matrix) for argument in arguments]
    with_weights = [leaves for leaves in each_leaves if any(map(_is_matrix, leaves))]
    for candidates in (with_weights, each_leaves):
        arrays = (
            leaf
            for leaves in candidates
            for leaf in leaves
            if isinstance(leaf, jax.Array | np.ndarray | SparseMatrix) and leaf.ndim
        )
        if types := {array.dtype for array in arrays if is_wide_float(array.dtype)}:
            return types.pop() if len(types) == 1 and bits_of(*types) == 16 else None
    return None


def _as_weight(dtype: DTypeLike | None, path: Any, leaf: Any) -> Any:
    if not isinstance(leaf, StructuredMatrix):
        return leaf
    is_scaled = isinstance(leaf, Quantized) or bits_of(leaf.dtype) == 6
    own = np.dtype(dtype or jnp.float32) if is_scaled else leaf.dtype
    is_weak = is_scaled and dtype is None
    return Weight.of(leaf.checked(), dtype=own, path=Path(_described(path)), weak_type=is_weak)


def _described(path: Any) -> str:
    """For a path into the function, its positional arguments or its keywords."""
    place, keys = "in the function itself", path[1:]
    if path[0].idx > 0:
        place, keys = f"in argument {keystr(keys[:1], simple=True)}", keys[1:]
    return f"{keystr(keys, simple=True, separator='.')!r} {place}" if keys else place


def _is_matrix(node: object) -> bool:
    return isinstance(node, StructuredMatrix)


def _as_result(value: Any) -> Any:
    return value.as_matrix() if is_weight(value) else value
