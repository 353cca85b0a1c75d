"""An operand together with a view of it, and the ways to select from it while it is compressed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_mma.arrays.base import (
    Operand,
    Pick,
    StructuredMatrix,
    picked_along,
    take_positions,
    todense,
)
from jax_mma.arrays.view import NeedsExpanding, Part, View


@dataclass(frozen=True, eq=False)
class Viewed:
    stored: Any  # an array, or a matrix without a fold
    view: View = field(metadata={"static": True})

    @classmethod
    def of(cls, operand: Operand, **fields: Any) -> Self:
        if isinstance(operand, StructuredMatrix):
            return cls(operand.unfolded, operand.view, **fields)
        return cls(operand, View.of(operand.shape), **fields)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    def todense(self) -> jax.Array:
        return self.view.seen(todense(self.stored))

    def transposed(self, permutation: Sequence[int]) -> Self:
        return replace(self, view=self.view.transposed(permutation))

    def reshaped(self, shape: Sequence[int]) -> Self:
        return replace(self, view=self.view.reshaped(tuple(shape)))

    def sliced(self, axis: int, pick: Pick) -> Self:
        """`pick` slices an array along the axis whose number it gets."""
        part = self._only_part(axis)
        picked = self._picked(part, pick)
        if isinstance(self.stored, StructuredMatrix) and picked.shape[axis] > 1:
            self.stored.check_cut(self.stored.ndim + part.axis)
        return picked

    def taken(self, axis: int, positions: jax.Array) -> Self:
        """As `jnp.take`, but the positions' axes come first, and `axis` stays with one element."""

        def take(leaf: jax.Array, at: int) -> jax.Array:
            taken, end = take_positions(leaf, positions, at), at + positions.ndim
            in_front = taken.transpose(*range(at, end), *range(at), *range(end, taken.ndim))
            return lax.expand_dims(in_front, [end])

        # An axis of one has no part, but the positions need one to pick from.
        part = self._only_part(axis) if self.shape[axis] != 1 else self._unit_part()
        picked = self._picked(part, take)
        shape = picked.view.stored_shape
        leading = View.of(shape).axes[: positions.ndim]
        return replace(picked, view=View(shape, leading + picked.view.axes))

    def stacked(self, part: Part) -> Self:
        """The same view, with `part` as the first stored axis. That may copy what is stored."""
        view = self.view
        is_first = part == (-len(view.stored_shape), 1, view.stored_shape[0]) and part.axis < -2
        if is_first and all(
            leaf.shape[:1] == (part.size,) for leaf in jax.tree.leaves(self.stored)
        ):
            return self

        def to_front(leaf: jax.Array, at: int) -> jax.Array:
            return jnp.expand_dims(jnp.moveaxis(leaf, at, 0), at + 1)

        if isinstance(self.stored, StructuredMatrix):
            self.stored.check_cut(self.stored.ndim + part.axis)
        stored = _within(self.stored, part, to_front)
        leading = Part(-stored.ndim, 1, part.size)
        return replace(self, stored=stored, view=_resized(view, stored.shape, part, leading, 1))

    def without_leading_axis(self) -> Self:
        """For scan: each leaf leads with the first axis, but the view is that of one slice."""
        viewed, count = self, len(self.view.axes[0])
        for place in reversed(range(count)):
            viewed = viewed.stacked(viewed.view.axes[0][place])
        return replace(
            viewed,
            stored=jax.tree.map(
                lambda leaf: leaf.reshape(self.shape[0], *leaf.shape[count:]), viewed.stored
            ),
            view=View(viewed.view.stored_shape[count:], viewed.view.axes[1:]),
        )

    def with_leading_axes(self, sizes: Sequence[int]) -> Self:
        """The view for leaves that have gained such axes."""
        shape = (*sizes, *self.view.stored_shape)
        return replace(self, view=View(shape, View.of(shape).axes[: len(sizes)] + self.view.axes))

    def _only_part(self, axis: int) -> Part:
        parts = self.view.axes[axis]
        if len(parts) != 1:
            raise NeedsExpanding(f"axis {axis} of shape {self.shape} is not within one stored axis")
        return parts[0]

    def _unit_part(self) -> Part:
        stored_shape = self.view.stored_shape
        if 1 not in stored_shape:
            raise NeedsExpanding(f"shape {self.shape} has an axis of one that is not stored")
        return Part(stored_shape.index(1) - len(stored_shape), 1, 1)

    def _picked(self, part: Part, pick: Pick) -> Self:
        stored = _within(self.stored, part, pick)
        size = stored.shape[part.axis] * part.size // self.view.stored_shape[part.axis]
        view = _resized(self.view, stored.shape, part, part._replace(size=size), size)
        return replace(self, stored=stored, view=view)


def _within(stored: Any, part: Part, pick: Pick) -> Any:
    if part.size != stored.shape[part.axis]:
        pick = _within_part(part, pick)
    return picked_along(stored, stored.ndim + part.axis, pick)


def _within_part(part: Part, pick: Pick) -> Pick:
    """Lets `pick` act on one part of the stored axis."""

    def pick_part(leaf: jax.Array, at: int) -> jax.Array:
        before, after = leaf.shape[:at], leaf.shape[at + 1 :]
        picked = pick(leaf.reshape(*before, -1, part.size, part.stride, *after), at + 1)
        return lax.collapse(picked, picked.ndim - len(after) - 3, picked.ndim - len(after))

    return pick_part


def _resized(view: View, stored_shape: tuple[int, ...], old: Part, new: Part, size: int) -> View:
    """The view with `new` for `old`, of which `size` positions are left on its stored axis."""

    def moved(part: Part) -> Part:
        if part.axis == old.axis and part.stride > old.stride:
            return part._replace(stride=part.stride // old.size * size)
        return new if part == old else part

    axes = (tuple(part for part in map(moved, parts) if part.size != 1) for parts in view.axes)
    return View(stored_shape, tuple(axes))
