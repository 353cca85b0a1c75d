"""A compressed weight on its way through a function that takes it for an array."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_mma.arrays.base import StructuredMatrix, stored_spec
from jax_mma.arrays.placement import shardings
from jax_mma.arrays.view import NeedsExpanding, View
from jax_mma.arrays.viewed import Viewed
from jax_mma.compat import INLINE_WHILE_TRACING, source_of
from jax_mma.ops.arguments import Options
from jax_mma.ops.views import ViewedProduct
from jax_mma.rewriting.activation import SharedActivation

_STATIC = {"static": True}
# It is inlined, so that the lowering sees where tokens such as `x.T` come from.
_run_with_shared_trace = jax.jit(ViewedProduct.run, static_argnums=1, inline=INLINE_WHILE_TRACING)


@dataclass(frozen=True)
class Path:
    """All paths compare equal, so that the layers of a model can share one trace."""

    text: str = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Weight(Viewed):
    """A subclass may replace the methods that say what becomes of it, up to `expanded_for`."""

    dtype: np.dtype[Any] = field(metadata=_STATIC)  # as the function sees it
    path: Path = field(metadata=_STATIC)
    weak_type: bool = field(default=False, metadata=_STATIC)

    def multiplied(
        self, product: ViewedProduct, options: Options, bias: jax.Array | None
    ) -> jax.Array:
        """Runs a product of which this is an operand."""
        if isinstance(options.activation, SharedActivation | None):
            return _run_with_shared_trace(product, options, bias)
        return product.run(options, bias)

    def multiplied_in_groups(self, product: ViewedProduct, options: Options) -> jax.Array:
        """Runs a ragged product, whose `b` leads with this weight's groups."""
        return product.run(options)

    def looked_up(self) -> "Weight | jax.Array":
        """After indexing. Single rows become an array, as for an embedding."""
        return self.todense() if 1 in self.view.stored_shape[-2:] else self

    def expanded_for(self, operation: str, reason: str | None = None) -> jax.Array:
        """For an operation that cannot take the weight as it is stored."""
        raise self.refusal(operation, reason)

    def refusal(self, operation: str, reason: str | None) -> ValueError:
        because = f": {reason.removesuffix('.')}" if reason else ""
        return ValueError(
            f"{operation} would have to expand the compressed weight {self.path.text}{because}. "
            "Leave that weight dense, or pass its `.todense()`."
        )

    def todense(self) -> jax.Array:
        return super().todense().astype(self.dtype)

    def map_leaves(self, function: Any, *others: Any) -> Self:
        return replace(self, stored=jax.tree.map(function, self.stored, *others))

    def abstract(self) -> jax.ShapeDtypeStruct:
        """The array that the function sees. It is sharded as the values are."""
        values = jax.typeof(jax.tree.leaves(self.stored)[0])
        sharding = None
        if not values.sharding.mesh.empty:
            entries = self.view.seen_entries(stored_spec(self.stored, values.sharding))
            sharding = values.sharding.update(spec=PartitionSpec(*entries))
        return jax.ShapeDtypeStruct(
            self.shape,
            self.dtype,
            sharding=sharding,
            weak_type=self.weak_type,
            manual_axis_type=values.manual_axis_type,
        )

    def leaf_shardings(self, sharding: NamedSharding) -> Any:
        """For a sharding of the array that is seen. Raises NeedsExpanding if none fits."""
        entries, dropped = self.view.stored_entries(sharding.spec.partitions)
        if dropped:
            raise NeedsExpanding(f"axis {dropped[0]} is stored within another")
        try:
            return shardings(self.stored, sharding.update(spec=PartitionSpec(*entries)))
        except ValueError as error:
            raise NeedsExpanding(str(error)) from None

    def as_matrix(self) -> StructuredMatrix | jax.Array:
        """What a function returns for it. That needs a view which a fold can express."""
        view, stored = self.view, self.stored
        while stored.ndim > 2 and stored.shape[0] == 1 and self.shape[:1] != (1,):
            stored = stored[0]  # Indexing has left this axis.
            view = View(stored.shape, view.axes)
        stack_axes = len(view.stored_shape) - 2
        plain = View.of(view.stored_shape)
        if view == plain:
            return stored
        if view == plain.transposed([*range(stack_axes), -1, -2]):
            return stored.mT
        trailing = view.axes[stack_axes:]
        if (
            view.axes[:stack_axes] != plain.axes[:stack_axes]
            or len(trailing) < 2
            or any(len(parts) > 1 for parts in trailing)
        ):
            return self.expanded_for("Returning it", "it has been reshaped or transposed")
        units = iter([axis for axis in (-2, -1) if view.stored_shape[axis] == 1])
        fold: list[tuple[int, int, int | None]] = []
        for parts in trailing:
            if not parts:
                axis = next(units, None)
                fold.append((-1, 1, 1) if axis is None else (axis, 1, None))
                continue
            [part] = parts
            fold.append((part.axis, part.stride, None if view.is_outermost(part) else part.size))
        return stored.folded(tuple(fold))


def is_weight(value: object) -> bool:
    return isinstance(value, Weight)


def is_wide_float(dtype: Any) -> bool:
    """Whether it is a type in which models calculate, and so has 16 bits or more."""
    return jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize > 1


def operation_of(equation: Any) -> str:
    name, source = equation.primitive.name, source_of(equation)
    return f"`{name}` at {source}" if source else f"`{name}` inside one of JAX's own functions"


def as_arrays(values: Any, operation: str, reason: str | None = None) -> list[Any]:
    return [each.expanded_for(operation, reason) if is_weight(each) else each for each in values]
