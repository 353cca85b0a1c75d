"""Everything static about one call of the primitive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_letters
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from jax_mma.arrays.base import Operand, leaf_axes
from jax_mma.ops.dtypes import DType
from jax_mma.plan.expression import Expression
from jax_mma.plan.problem import Precision
from jax_mma.plan.tiling import Tiling
from jax_mma.runtime.device import Device

Activation = Callable[[jax.Array], jax.Array]


class Inputs(NamedTuple):
    """A Quantized operand here has scales in groups; any other scale has become a term."""

    a: Operand
    b: Operand
    terms: tuple[jax.Array, ...] = ()


class Labels(NamedTuple):
    """A letter for each logical axis, as in einsum.

    A label that the result lacks is contracted, and is in both operands. A term's labels are some
    of the result's, in the same order.
    """

    a: str
    b: str
    result: str
    terms: tuple[str, ...] = ()

    @property
    def subscripts(self) -> str:
        return f"{self.a},{self.b}->{self.result}"

    @property
    def contracted(self) -> str:
        return "".join(label for label in self.a if label not in self.result)

    def unused(self) -> str:
        return next(label for label in ascii_letters if label not in self.a + self.b)

    def sizes(self, inputs: Inputs) -> dict[str, int]:
        return dict(zip(self.a + self.b, inputs.a.shape + inputs.b.shape, strict=True))

    def of_leaves(self, inputs: Inputs) -> list[tuple[str | None, ...]]:
        """The label of each axis of each leaf, or None for an axis inside a block."""
        each_input = zip(
            (inputs.a, inputs.b, *inputs.terms), (self.a, self.b, *self.terms), strict=True
        )
        return [
            tuple(None if axis is None else labels[axis] for axis in axes)
            for operand, labels in each_input
            for axes in leaf_axes(operand)
        ]


class Options(NamedTuple):
    precision: Precision
    backend: str
    instruction: str | None
    stand_in: Device | None
    tiling: Tiling | None = None  # pinned by tests and tuning runs
    cpu_vectors: str | None = None  # the setting of that name, when the call was traced
    backward: bool = False  # the product is part of the gradient of the caller's

    @property
    def needs_kernel(self) -> bool:
        return self.backend == "mma" or self.instruction is not None


class Definition(NamedTuple):
    """An epilogue as the caller wrote it. The terms have reference.with_terms's names."""

    term_names: tuple[str, ...]
    activation: Activation | None
    dtype: DType  # in which it calculates


@dataclass(frozen=True)
class Spec:
    structure: Any  # of Inputs
    labels: Labels
    sum_dtype: DType
    result_dtype: DType
    options: Options
    epilogue: Expression = ()  # empty if the sums are only converted
    # For derivatives, which must follow any custom rule of the activation. Equal expressions
    # compile to the same code, so it takes no part in comparisons.
    definition: Definition | None = field(default=None, compare=False, repr=False)
    result_spec: PartitionSpec | None = None  # over Explicit mesh axes, if the caller asked
    # Set where f32 sums only serve an epilogue, so that backward products have the caller's type.
    cotangent_dtype: DType | None = None

    @property
    def sums_only(self) -> "Spec":
        labels = self.labels._replace(terms=())
        return replace(
            self, labels=labels, epilogue=(), definition=None, result_dtype=self.sum_dtype
        )

    def inputs(self, leaves: Sequence[Any]) -> Inputs:
        return self.structure.unflatten(leaves)

    def result_shape(self, inputs: Inputs) -> tuple[int, ...]:
        sizes = self.labels.sizes(inputs)
        return tuple(sizes[label] for label in self.labels.result)

    def __str__(self) -> str:
        """For printed jaxprs."""
        return self.labels.subscripts + "".join(f" with [{term}]" for term in self.labels.terms)


def align(array: jax.Array, labels: str, wanted: str) -> jax.Array:
    """Puts `array` in the order of `wanted`, with an axis of one for each label that it lacks."""
    ordered = array.transpose([labels.index(label) for label in wanted if label in labels])
    return jax.lax.expand_dims(
        ordered, [i for i, label in enumerate(wanted) if label not in labels]
    )
