"""What sparse, packed and quantized matrices have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from math import prod
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_mma.arrays.view import Fold, Shape, View

# For each axis of a leaf, the logical axis that it follows, or None for one inside a block.
LeafAxes = tuple[int | None, ...]
# It selects along the axis of a leaf whose number it gets. The axis stays, and new ones may lead.
Pick = Callable[[jax.Array, int], jax.Array]
Node = TypeVar("Node")


class StructuredMatrix(ABC):
    """A stack of matrices whose shape follows from its leaves, so scan and vmap can slice it.

    A weight whose contracted axes are others than one of its last two is stored as such a stack
    too, and has a `fold`. The abstract methods all concern what is stored.
    """

    # NumPy then leaves `array @ matrix` to __rmatmul__.
    __array_ufunc__ = None
    # The modules that define these functions set them here.
    product: ClassVar[Callable[..., jax.Array]]
    index: ClassVar[Callable[..., Any]]

    fold: Fold | None

    @property
    @abstractmethod
    def stored_shape(self) -> Shape: ...

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]: ...

    @abstractmethod
    def folded(self, fold: Fold | None) -> Self:
        """The same leaves with another fold."""

    @abstractmethod
    def transposed(self) -> Self:
        """The same stack with each matrix transposed."""

    @abstractmethod
    def expanded(self) -> jax.Array:
        """The stack as an array, without checks."""

    @abstractmethod
    def leaf_axes(self) -> list[LeafAxes]:
        """In the order of `jax.tree.leaves`."""

    @abstractmethod
    def along(self, axis: int, pick: Pick) -> Self:
        """What `pick` would make of the expanded stack. It may raise NeedsExpanding."""

    @abstractmethod
    def check_cut(self, axis: int) -> None:
        """Raises NeedsExpanding if blocks or groups run along the axis."""

    def checked(self) -> Self:
        """The matrix to calculate with. Raises if its leaves no longer make one."""
        return self

    def todense(self) -> jax.Array:
        if self.fold is None:
            return self.checked().expanded()
        return self.view.seen(self.unfolded.todense())

    @property
    def unfolded(self) -> Self:
        """The stack of matrices that is stored."""
        return self if self.fold is None else self.folded(None)

    @property
    def view(self) -> View:
        return View.of(self.stored_shape, self.fold)

    @property
    def shape(self) -> Shape:
        return self.stored_shape if self.fold is None else self.view.shape

    @property
    def mT(self) -> Self:
        """With the last two axes swapped."""
        if self.fold is None:
            return self.transposed()
        return self.folded((*self.fold[:-2], self.fold[-1], self.fold[-2]))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """What the leaves take in device memory."""
        leaf_bits = (prod(leaf.shape) * bits_of(leaf.dtype) for leaf in jax.tree.leaves(self))
        return sum((bits + 7) // 8 for bits in leaf_bits)

    @property
    def sharding(self) -> jax.sharding.Sharding:
        """That of the values, over the logical axes.

        It is never None, or `nnx.eval_shape` would put a dense array in the matrix's place.
        """
        values = jax.tree.leaves(self)[0]
        if not hasattr(values, "shape"):
            raise AttributeError(f"A matrix whose leaves are {type(values)} has no sharding.")
        sharding: Any = getattr(values, "sharding", None) or jax.typeof(values).sharding
        if not isinstance(sharding, jax.NamedSharding):
            return sharding
        return sharding.update(spec=jax.P(*self.view.seen_entries(stored_spec(self, sharding))))

    @property
    def T(self) -> Self:
        if self.ndim > 2:
            raise ValueError(
                f"`.T` would reverse the batch axes of shape {self.shape} too. Use `.mT`, which "
                "transposes each matrix."
            )
        return self.mT if self.ndim == 2 else self

    def __matmul__(self, other: Any) -> jax.Array:
        return StructuredMatrix.product(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        return StructuredMatrix.product(other, self)

    def __getitem__(self, key: Any) -> Any:
        return StructuredMatrix.index(self, key)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} is never expanded silently. Pass it as an argument to "
            "`jax_mma.rewrite(f)`, or call `.todense()`."
        )


Operand = jax.Array | StructuredMatrix


def leaf_axes(operand: Operand) -> list[LeafAxes]:
    if isinstance(operand, StructuredMatrix):
        return operand.leaf_axes()
    return [tuple(range(operand.ndim))]


def stored_spec(operand: Operand, of_values: jax.NamedSharding) -> list[Any]:
    """The mesh axes that split each stored axis, given the sharding of the first leaf."""
    axes = leaf_axes(operand)[0]
    entries = dict(zip(axes, of_values.spec.partitions, strict=False))
    return [entries.get(axis) for axis in range(sum(each is not None for each in axes))]


def picked_along(operand: Any, axis: int, pick: Pick) -> Any:
    return (
        operand.along(axis, pick) if isinstance(operand, StructuredMatrix) else pick(operand, axis)
    )


def check_single(value: object) -> None:
    if isinstance(value, Mapping):
        raise TypeError(
            f"Expected one matrix, but got a {type(value).__name__}. Call this for each of its "
            "entries."
        )


def exportable(node_type: type[Node]) -> type[Node]:
    """Lets `jax.export` serialize a pytree node whose static data is a tuple."""
    return jax.export.register_pytree_node_serialization(
        node_type,
        serialized_name=f"jax_mma.{node_type.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda data: as_tuples(json.loads(data)),
    )


def as_tuples(value: Any) -> Any:
    """JSON has only lists, which cannot be hashed."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def as_array(value: Any) -> jax.Array:
    """`jnp.asarray`, but it refuses 64-bit numbers that would wrap or overflow in 32 bits."""
    check_single(value)
    return jnp.asarray(jax.tree.map(_narrowed, value))


def _narrowed(given: Any) -> Any:
    if not isinstance(given, np.ndarray | np.generic):
        return given
    wide, dtype = np.asarray(given), jax.dtypes.canonicalize_dtype(given.dtype)
    if dtype == wide.dtype:
        return given
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    if np.issubdtype(dtype, np.integer):
        lost = narrow != wide
    else:
        lost = np.isinf(narrow) & np.isfinite(wide)
    if lost.any():
        raise ValueError(
            f"With jax_enable_x64 off, {wide.dtype} becomes {dtype}, which would change "
            f"{wide[lost][0]} to {narrow[lost][0]}. Turn it on, or convert the array yourself."
        )
    return narrow


def check_integers(name: str, leaf: Any) -> None:
    """Refuses a leaf of codes that an optimizer or a tree-wide cast has turned into floats.

    JAX also fills trees with shardings, shapes and summaries such as norms, which pass.
    """
    is_array = isinstance(leaf, jax.Array | np.ndarray) and leaf.ndim > 1
    if is_array and leaf.dtype.kind not in "iu" and jnp.issubdtype(leaf.dtype, jnp.inexact):
        raise ValueError(
            f"The matrix's {name} are {leaf.dtype}, as after a cast of every leaf or an "
            "optimizer's step, but they are codes that no arithmetic may touch. Cast with `astype` "
            "or only the float leaves, and give an optimizer only `.values` or `.scale`."
        )


def without_derivative(message: str) -> Callable[[jax.Array], jax.Array]:
    """The identity, as a function that raises when it is differentiated."""

    def refuse(primals: Any, tangents: Any) -> NoReturn:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda array: array)
    identity.defjvp(refuse)
    return identity


_narrow_constant = without_derivative(
    "The gradient of these values or scales would have their type, a float of 8 bits or fewer, "
    "where most of it underflows. Keep the matrix out of what is differentiated, and train a dense "
    "master copy, or float32 scales with `q.replace(scale=scale)`."
)


def refusing_narrow_gradient(leaf: Any) -> Any:
    is_narrow_float = jnp.issubdtype(leaf.dtype, jnp.floating) and bits_of(leaf.dtype) <= 8
    return _narrow_constant(leaf) if is_narrow_float and isinstance(leaf, jax.core.Tracer) else leaf


def is_concrete(array: Any) -> bool:
    """Whether this process can read the array's elements, in order to check them."""
    return not any(
        isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct)
        or (isinstance(leaf, jax.Array) and not leaf.is_fully_addressable)
        for leaf in jax.tree.leaves(array)
    )


def todense(operand: Operand) -> jax.Array:
    return operand.todense() if isinstance(operand, StructuredMatrix) else operand


def bits_of(dtype: DTypeLike) -> int:
    dtype = np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return ml_dtypes.iinfo(dtype).bits
    if dtype.name.startswith("float"):
        return ml_dtypes.finfo(dtype).bits
    return 8 * dtype.itemsize


def take_positions(array: jax.Array, positions: Any, axis: int) -> jax.Array:
    """`jnp.take` for positions in range. Its result has a sharding on Explicit mesh axes too."""
    sharding, of_positions = jax.typeof(array).sharding, jax.typeof(positions).sharding
    if positions.ndim == 0 and not any(sharding.spec[axis : axis + 1]):
        return lax.dynamic_index_in_dim(
            array, positions, axis, keepdims=False, allow_negative_indices=False
        )
    mesh = of_positions.mesh if sharding.mesh.empty else sharding.mesh
    if not mesh.explicit_axes:
        # This traces several times as fast as indexing does.
        others = [*range(axis), *range(axis + positions.ndim, array.ndim + positions.ndim - 1)]
        numbers = lax.GatherDimensionNumbers(tuple(others), (axis,), (axis,))
        sizes = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
        return lax.gather(array, lax.expand_dims(positions, [-1]), numbers, sizes, mode="clip")
    own = of_positions.spec
    taken = set(jax.tree.leaves(tuple(own)))
    kept = [None if taken & set(jax.tree.leaves(each)) else each for each in sharding.spec]
    out_sharding = jax.NamedSharding(mesh, jax.P(*kept[:axis], *own, *kept[axis + 1 :]))
    return array.at[*[slice(None)] * axis, positions].get(
        mode="clip", wrap_negative_indices=False, out_sharding=out_sharding
    )


def other_axis(axis: int) -> int:
    """The matrix axis, -2 or -1, that is not `axis`."""
    return -1 if axis == -2 else -2


def reshape_axes(array: jax.Array, start: int, stop: int, *sizes: int) -> jax.Array:
    """Resizes the axes from `start` up to `stop`, which count from the end; 0 is the end."""
    return array.reshape(*array.shape[:start], *sizes, *(array.shape[stop:] if stop else ()))
