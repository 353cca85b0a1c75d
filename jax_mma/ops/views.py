"""A `dot_general` of operands that are seen through views, as a product of what is stored.

The compressed operand keeps its stored axes, and the other one is reshaped to match. The result
comes with a view too, so that a bias and an activation can be fused through reshapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from string import ascii_letters
from typing import Any, Self

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jax_mma.arrays.base import Operand, StructuredMatrix
from jax_mma.arrays.view import NeedsExpanding, Part, View
from jax_mma.arrays.viewed import Viewed
from jax_mma.ops.arguments import Options
from jax_mma.ops.groups import Groups
from jax_mma.ops.product import multiply
from jax_mma.ops.spec import Labels


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ViewedProduct:
    a: Operand
    b: Operand
    labels: Labels = field(metadata={"static": True})
    result: View = field(metadata={"static": True})
    groups: Groups | None = None

    def in_groups(self, groups: Groups) -> Self:
        """For an `a` that leads with its tokens, and a `b` that has gained a leading axis."""
        group = self.labels.unused()
        labels = self.labels._replace(b=group + self.labels.b, ragged=group + self.labels.a[0])
        return replace(self, labels=labels, groups=groups)

    def transposed(self, permutation: Sequence[int]) -> Self:
        return replace(self, result=self.result.transposed(permutation))

    def reshaped(self, shape: Sequence[int]) -> Self:
        return replace(self, result=self.result.reshaped(tuple(shape)))

    def run(self, options: Options, bias: jax.Array | None = None) -> jax.Array:
        """`bias`, the activation and `out_sharding` all concern the result as it is seen."""
        labels, view = self._in_seen_order()
        if activation := options.activation:
            options = options._replace(
                activation=lambda sums: view.stored(activation(view.seen(sums)))
            )
        wanted = options.out_sharding
        if wanted is not None:
            entries, _ = view.stored_entries(getattr(wanted, "spec", wanted).partitions)
            options = options._replace(out_sharding=PartitionSpec(*entries))
        terms = {} if bias is None else {"bias": view.stored(bias)}
        result = view.seen(
            multiply(self.a, self.b, labels, terms, options, may_expand=False, groups=self.groups)
        )
        is_explicit = wanted is not None and jax.typeof(result).sharding.mesh.explicit_axes
        return jax.reshard(result, wanted) if is_explicit else result

    def _in_seen_order(self) -> tuple[Labels, View]:
        """Has the product write its result so that no transpose needs to follow, if it can."""
        view = self.result
        every_axis = range(-len(view.stored_shape), 0)
        seen = dict.fromkeys(part.axis for part in view.parts)
        order = [*(axis for axis in every_axis if axis not in seen), *seen]
        moved = dict(zip(order, every_axis, strict=True))
        axes = (tuple(part._replace(axis=moved[part.axis]) for part in own) for own in view.axes)
        labels = self.labels._replace(result="".join(self.labels.result[axis] for axis in order))
        return labels, View(tuple(view.stored_shape[axis] for axis in order), tuple(axes))


def viewed_product(lhs: Viewed, rhs: Viewed, numbers: lax.DotDimensionNumbers) -> ViewedProduct:
    """Raises NeedsExpanding if that would cut a compressed operand along its blocks or groups."""
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = numbers
    sides = [_Side(lhs, lhs_contracted, lhs_batch), _Side(rhs, rhs_contracted, rhs_batch)]
    leader = 1 if isinstance(rhs.stored, StructuredMatrix) else 0
    leading = sides[leader].with_whole_axes()
    following = sides[1 - leader].matched_to(leading)

    # The follower's paired axes take the leader's labels.
    letters = iter(ascii_letters)
    leading_labels = [next(letters) for _ in leading.stored_shape]
    following_labels = [next(letters) for _ in following.stored_shape]
    for own, other in zip(following.paired_parts, leading.paired_parts, strict=True):
        following_labels[own.axis] = leading_labels[other.axis]
    sides[leader], sides[1 - leader] = leading, following
    labels = ["".join(following_labels)] * 2
    labels[leader] = "".join(leading_labels)

    contracted = {leading_labels[axis] for axis in leading.stored_axes(leading.contracted)}
    sizes = dict(zip("".join(labels), sides[0].stored_shape + sides[1].stored_shape, strict=True))
    result = "".join(label for label in sizes if label not in contracted)

    def in_result(side: int, axis: int) -> tuple[Part, ...]:
        return tuple(
            part._replace(axis=result.index(labels[side][part.axis]) - len(result))
            for part in sides[side].viewed.view.axes[axis]
        )

    axes = [in_result(leader, axis) for axis in leading.batch]
    axes += [in_result(side, axis) for side in (0, 1) for axis in sides[side].free]
    view = View(tuple(sizes[label] for label in result), tuple(axes))
    a, b = (side.viewed.stored for side in sides)
    return ViewedProduct(a, b, Labels(labels[0], labels[1], result), view)


@dataclass(frozen=True, eq=False)
class _Side:
    viewed: Viewed
    contracted: Sequence[int]
    batch: Sequence[int]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.viewed.view.stored_shape

    @property
    def paired(self) -> list[int]:
        return [*self.contracted, *self.batch]

    @property
    def free(self) -> list[int]:
        return [axis for axis in range(len(self.viewed.shape)) if axis not in self.paired]

    @property
    def paired_parts(self) -> list[Part]:
        return self.parts(self.paired)

    def parts(self, axes: Sequence[int]) -> list[Part]:
        return [part for axis in axes for part in self.viewed.view.axes[axis]]

    def stored_axes(self, axes: Sequence[int]) -> set[int]:
        return {part.axis for part in self.parts(axes)}

    def with_whole_axes(self) -> Self:
        """Each stored axis is then wholly contracted, wholly a batch axis or wholly free."""
        for own, others in (
            (self.batch, [*self.contracted, *self.free]),
            (self.contracted, self.free),
        ):
            shared = self.stored_axes(others)
            if part := next((part for part in self.parts(own) if part.axis in shared), None):
                return replace(self, viewed=self.viewed.stacked(part)).with_whole_axes()
        return self

    def matched_to(self, leader: "_Side") -> Self:
        """Its paired axes then have the same parts as the leader's, within stored axes alike."""
        if isinstance(self.viewed.stored, StructuredMatrix):
            whole = self.with_whole_axes()
            if _pattern(whole.paired_parts) != _pattern(leader.paired_parts):
                raise NeedsExpanding("the other operand is compressed too, and is stored unlike it")
            return whole

        # Each of the leader's stored axes comes where this operand has the first part of it.
        partners = dict(zip(self.paired, leader.paired, strict=True))
        sizes: dict[Any, int] = {}
        parts: list[list[tuple[Any, Part]]] = []
        for axis, size in enumerate(self.viewed.shape):
            if axis in partners:
                theirs = leader.viewed.view.axes[partners[axis]]
                sizes |= {("paired", each.axis): leader.stored_shape[each.axis] for each in theirs}
                parts.append([(("paired", each.axis), each) for each in theirs])
            else:
                sizes["free", axis] = size
                parts.append([] if size == 1 else [(("free", axis), Part(0, 1, size))])
        numbers = {key: number - len(sizes) for number, key in enumerate(sizes)}
        axes = (tuple(part._replace(axis=numbers[key]) for key, part in own) for own in parts)
        view = View(tuple(sizes.values()), tuple(axes))
        return replace(self, viewed=Viewed(view.stored(self.viewed.todense()), view))


def _pattern(parts: Sequence[Part]) -> list[Part]:
    """The parts, with their stored axes numbered as they occur."""
    axes = list(dict.fromkeys(part.axis for part in parts))
    return [part._replace(axis=axes.index(part.axis)) for part in parts]
