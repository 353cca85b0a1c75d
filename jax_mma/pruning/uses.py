"""Traces a model to find how it uses each weight, and whether the compressed one would do."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import Any

import jax
import numpy as np

from jax_mma.arrays.base import StructuredMatrix
from jax_mma.arrays.view import NeedsExpanding, Shape
from jax_mma.ops.arguments import Options
from jax_mma.ops.views import ViewedProduct
from jax_mma.pruning.watching import Meeting, Model, Watched, run_expanded, watched
from jax_mma.rewriting.weight import Path, Weight, is_weight


@dataclass(eq=False)
class Use:
    """What a model does with one weight. Axes count from the end, which scan leaves alone."""

    shape: Shape
    clock: Iterator[int]
    first_product: int | None = None
    contractions: set[tuple[int, ...]] = field(default_factory=set)
    # Each position along these axes is a matrix with inputs of its own, as a layer or an expert is.
    stack_axes: set[int] = field(default_factory=set)
    is_looked_up: bool = False
    refusal: str | None = None

    def multiplied(self, meeting: Meeting) -> None:
        if self.first_product is None:
            self.first_product = next(self.clock)
        if isinstance(meeting.partner, Watched):
            self.refuse("It is multiplied by another parameter. To compress one, `select` it alone")
        long_axes = [axis for axis in range(-len(self.shape), 0) if self.shape[axis] > 1]
        labels = {
            axis: meeting.weight_labels[axis]
            for axis in long_axes
            if -axis <= meeting.weight.ndim and meeting.weight.shape[axis] > 1
        }
        contracted = tuple(axis for axis in labels if labels[axis] in meeting.contracted)
        paired = meeting.partner_labels + (meeting.weight_labels[0] if meeting.groups else "")
        free = [axis for axis in labels if labels[axis] not in paired]
        if not contracted or not free:
            self.refuse("A product uses it as a vector, with one input or one output channel")
        self.contractions.add(contracted)
        self.stack_axes.update(set(long_axes) - {*contracted, *free})

    def looked_up(self) -> None:
        self.is_looked_up = True

    def expanded_for(self, operation: str, reason: str | None) -> None:
        self.refuse(f"{operation} would have to expand it" + (f": {reason}" if reason else ""))

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or f"{reason.removesuffix('.')}."

    @property
    def why_dense(self) -> str | None:
        if not self.contractions:
            if self.refusal:
                return f"No product uses it as it is. {self.refusal}"
            if self.is_looked_up:
                return "It is only looked up, so it has no inputs to calibrate on."
            return "No product uses it."
        if len(self.contractions) > 1 and not self.refusal:
            return f"Products contract it along different axes, {sorted(self.contractions)}."
        return self.refusal

    @property
    def contracted(self) -> tuple[int, ...]:
        [axes] = self.contractions
        return axes

    @property
    def k(self) -> int:
        return prod(self.shape[axis] for axis in self.contracted)

    @property
    def stack_shape(self) -> Shape:
        return self.shape_along(self.stack_axes)

    def shape_along(self, axes: Iterable[int]) -> Shape:
        """The weight's shape, with one for every other axis."""
        return tuple(
            size if axis in axes else 1 for axis, size in enumerate(self.shape, -len(self.shape))
        )


def find_uses(model: Model, places: Iterable[int], batch: Any) -> dict[int, Use]:
    clock = count()
    uses = {place: Use(model.leaves[place].shape, clock) for place in places}

    def run(arrays: dict[int, Any], batch: Any) -> None:
        model(arrays | {place: watched(arrays[place], use) for place, use in uses.items()}, batch)

    jax.eval_shape(run, model.arrays, batch)
    return uses


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class _OnTrial(Weight):
    """A compressed weight that notes what `rewrite` would raise for."""

    use: Use = field(metadata={"static": True})

    def multiplied(
        self, product: ViewedProduct, options: Options, bias: jax.Array | None
    ) -> jax.Array:
        try:
            return super().multiplied(product, options, bias)
        except NeedsExpanding as reason:
            self.use.expanded_for("A product", str(reason))
            return run_expanded(product, options, bias)

    def multiplied_in_groups(self, product: ViewedProduct, options: Options) -> jax.Array:
        return self.multiplied(product, options, None)

    def expanded_for(self, operation: str, reason: str | None = None) -> jax.Array:
        self.use.expanded_for(operation, reason)
        return self.todense()


def note_refusals(
    model: Model, compressed: Mapping[int, StructuredMatrix], uses: Mapping[int, Use], batch: Any
) -> None:
    """What a model may do with a weight depends on its format, as when a shard cuts its groups."""

    def on_trial(place: int, matrix: StructuredMatrix) -> Weight:
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(model.leaves[place].dtype))
        return _OnTrial.of(matrix, dtype=dtype, path=Path(model.paths[place]), use=uses[place])

    def run(arrays: dict[int, Any], batch: Any) -> None:
        weights = {place: on_trial(place, arrays[place]) for place in compressed}
        for result in jax.tree.leaves(model(arrays | weights, batch), is_leaf=is_weight):
            if is_weight(result):
                result.as_matrix()

    jax.eval_shape(run, model.arrays | dict(compressed), batch)
