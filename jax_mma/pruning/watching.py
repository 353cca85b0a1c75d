"""Dense weights that go through `rewrite`'s interpreter, and report what happens to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_mma.arrays.base import LeafAxes, Pick, StructuredMatrix, todense
from jax_mma.arrays.view import Fold, Shape
from jax_mma.ops.arguments import Options
from jax_mma.ops.groups import Groups
from jax_mma.ops.views import ViewedProduct
from jax_mma.pruning.tree import flatten_with_paths
from jax_mma.rewriting import rewrite
from jax_mma.rewriting.interpreter import Interpreter
from jax_mma.rewriting.weight import Path, Weight

_STATIC = {"static": True}


@dataclass(frozen=True)
class Model:
    """`f(params, batch)`, as a function of the arrays among the parameters, by their place."""

    f: Callable[..., Any]
    structure: Any
    paths: list[str]
    leaves: list[Any]

    @staticmethod
    def of(f: Callable[..., Any], params: Any) -> "Model":
        paths, leaves, structure = flatten_with_paths(params)
        return Model(f, structure, paths, leaves)

    @property
    def arrays(self) -> dict[int, Any]:
        """A module's other leaves, such as functions and flags, cannot be traced."""
        kinds = jax.Array | np.ndarray | StructuredMatrix
        return {place: leaf for place, leaf in enumerate(self.leaves) if isinstance(leaf, kinds)}

    def params_with(self, replaced: Mapping[int, Any]) -> Any:
        return self.structure.unflatten(replaced.get(*each) for each in enumerate(self.leaves))

    def __call__(self, arrays: Mapping[int, Any], batch: Any) -> Any:
        """Follows the Weights among `arrays`. What is compressed already just runs."""
        return Interpreter().call(rewrite(self.f), self.params_with(arrays), batch)


@dataclass(frozen=True)
class Meeting:
    """A watched weight and its partner in a product. Labels that both have are paired axes."""

    weight: "Watched"
    weight_labels: str
    partner: Any
    partner_labels: str
    contracted: str
    # In a ragged product, the weight leads with these, and the partner with their tokens.
    groups: Groups | None


class Observer(Protocol):
    """Its methods are called while the model is traced."""

    def multiplied(self, meeting: Meeting) -> None: ...

    def looked_up(self) -> None: ...

    def expanded_for(self, operation: str, reason: str | None) -> None: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Watched(StructuredMatrix):
    """An array in its own shape, with marks that broadcast against it and are sliced with it."""

    values: jax.Array
    marks: tuple[jax.Array, ...]
    observer: Observer = field(metadata=_STATIC)
    fold: Fold | None = field(default=None, metadata=_STATIC)

    @property
    def stored_shape(self) -> Shape:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def folded(self, fold: Fold | None) -> Self:
        return replace(self, fold=fold)

    def transposed(self) -> Self:
        return jax.tree.map(jnp.matrix_transpose, self)

    def expanded(self) -> jax.Array:
        return self.values

    def leaf_axes(self) -> list[LeafAxes]:
        return [tuple(range(self.values.ndim))] + [
            tuple(None if size == 1 else axis for axis, size in enumerate(mark.shape))
            for mark in self.marks
        ]

    def along(self, axis: int, pick: Pick) -> Self:
        values = pick(self.values, axis)
        leading = values.shape[: values.ndim - self.values.ndim]
        marks = tuple(
            pick(mark, axis)
            if mark.shape[axis] == self.shape[axis]
            else jnp.broadcast_to(mark, leading + mark.shape)
            for mark in self.marks
        )
        return replace(self, values=values, marks=marks)

    def check_cut(self, axis: int) -> None:
        """An array can be cut anywhere."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class WatchedWeight(Weight):
    """It never raises, and calculates what the dense weight would."""

    is_table: bool = field(default=False, metadata=_STATIC)

    def multiplied(
        self, product: ViewedProduct, options: Options, bias: jax.Array | None
    ) -> jax.Array:
        labels = product.labels
        sides = (product.a, labels.a), (product.b, labels.b)
        for (operand, own), partner in (sides, sides[::-1]):
            if isinstance(operand, Watched):
                meeting = Meeting(operand, own, *partner, labels.contracted, product.groups)
                operand.observer.multiplied(meeting)
        return run_expanded(product, options, bias)

    def multiplied_in_groups(self, product: ViewedProduct, options: Options) -> jax.Array:
        return self.multiplied(product, options, None)

    def looked_up(self) -> Weight | jax.Array:
        # Of a weight with more axes, such as [model, 2, hidden], one position is still a matrix.
        picked = super().looked_up() if self.is_table else self
        if picked is not self:
            self.stored.observer.looked_up()
        return picked

    def expanded_for(self, operation: str, reason: str | None = None) -> jax.Array:
        self.stored.observer.expanded_for(operation, reason)
        return self.todense()


def watched(array: jax.Array, observer: Observer, *marks: jax.Array) -> WatchedWeight:
    stored = Watched(array, marks, observer)
    return WatchedWeight.of(stored, dtype=array.dtype, path=Path(""), is_table=array.ndim == 2)


def run_expanded(product: ViewedProduct, options: Options, bias: jax.Array | None) -> jax.Array:
    dense = replace(product, a=todense(product.a), b=todense(product.b))
    return dense.run(options._replace(backend="xla"), bias)
