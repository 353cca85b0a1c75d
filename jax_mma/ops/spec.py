"""Everything static about one call of the primitive."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from math import prod
from string import ascii_letters
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from jax_mma.arrays.base import Operand, leaf_axes
from jax_mma.arrays.convert import convert
from jax_mma.arrays.quantized import Quantized
from jax_mma.ops.dtypes import DType
from jax_mma.ops.epilogue import Epilogue, evaluate
from jax_mma.ops.groups import Groups
from jax_mma.plan.problem import Precision
from jax_mma.plan.select import Pin
from jax_mma.runtime.device import Device
from jax_mma.runtime.table import Tuning

PASS_PREFIX = "jax_mma pass: "

# From the type that the activation returns to the result's.
ResultDType = Callable[[DType], DType]


class Inputs(NamedTuple):
    """A Quantized operand here has leaves of its own rank, and no permutation."""

    a: Operand
    b: Operand
    terms: tuple[jax.Array, ...] = ()
    up: Operand | None = None  # a gate's second weight, with the labels and the format of b
    groups: Groups | None = None

    @property
    def each_product(self) -> list["Inputs"]:
        """The inputs of the sums alone: one set, or two for a gate."""
        weights = [self.b] if self.up is None else [self.b, self.up]
        return [Inputs(self.a, weight, groups=self.groups) for weight in weights]


class Labels(NamedTuple):
    """A letter for each logical axis, as in einsum.

    A label that the result lacks is contracted, and is in both operands. A term's labels are some
    of the result's, in the same order.

    A ragged product has a label for its groups and one for their tokens, and leaves out the pairs
    in which the token is not in the group. So "mk,gkn->mn" multiplies each token by its own
    group's matrix, and "mk,mn->gkn" sums each group's tokens. Terms may lead with the groups.
    """

    a: str
    b: str
    result: str
    terms: tuple[str, ...] = ()
    ragged: str = ""  # the labels of the groups and of the tokens

    @property
    def selected(self) -> str:
        """The groups' label if the result lacks it, because each token selects one of them."""
        return "" if self.ragged[:1] in self.result else self.ragged[0]

    @property
    def kept(self) -> str:
        """The labels along which nothing is summed."""
        return self.selected + self.result

    @property
    def contracted(self) -> str:
        return "".join(label for label in self.a if label not in self.kept)

    def unused(self) -> str:
        return next(label for label in ascii_letters if label not in self.a + self.b + self.ragged)

    def sizes(self, inputs: Inputs) -> dict[str, int]:
        sizes = dict(zip(self.a + self.b, inputs.a.shape + inputs.b.shape, strict=True))
        return sizes | ({self.ragged[0]: inputs.groups.numbers.shape[0]} if inputs.groups else {})

    def contracted_size(self, inputs: Inputs) -> int:
        sizes = self.sizes(inputs)
        return prod(sizes[label] for label in self.contracted)

    def of_leaves(self, inputs: Inputs) -> list[tuple[str | None, ...]]:
        """The label of each axis of each leaf, or None for an axis inside a block."""
        each_input = [(inputs.a, self.a), (inputs.b, self.b)]
        each_input += zip(inputs.terms, self.terms, strict=True)
        each_input += [] if inputs.up is None else [(inputs.up, self.b)]
        return [
            tuple(None if axis is None else labels[axis] for axis in axes)
            for operand, labels in each_input
            for axes in leaf_axes(operand)
        ] + ([(None,), (self.ragged[0],)] if inputs.groups else [])


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The primitive computes `epilogue(sums of a * b, terms)`, and rounds it to `result_dtype`."""

    labels: Labels
    sum_dtype: DType
    result_dtype: DType
    precision: Precision
    epilogue: Epilogue | None = None
    structure: Any = None  # the pytree of Inputs, which `bind` fills in
    result_spec: PartitionSpec | None = None  # over Explicit mesh axes, if the caller asked
    # This is set where f32 sums only serve an epilogue, so that backward products have the
    # caller's type.
    cotangent_dtype: DType | None = None
    backward: bool = False  # whether it is part of the gradient of the caller's product
    # For each of the first terms, the operand whose scale it is: "a", "b" or "up".
    scale_terms: tuple[str, ...] = ()

    backend: str = "auto"
    instruction: str | None = None
    # These are settings as they were while the call was traced. It may be lowered much later.
    stand_in: Device | None = None
    cpu_vectors: str | None = None
    pin: Pin | None = None
    tuning: Tuning | None = None

    @property
    def needs_kernel(self) -> bool:
        return self.backend == "mma" or self.instruction is not None

    @property
    def sums_only(self) -> "Spec":
        labels = self.labels._replace(terms=())
        return replace(self, labels=labels, epilogue=None, result_dtype=self.sum_dtype)

    def inputs(self, leaves: Sequence[Any]) -> Inputs:
        return self.structure.unflatten(leaves)

    def result_shape(self, inputs: Inputs) -> tuple[int, ...]:
        sizes = self.labels.sizes(inputs)
        return tuple(sizes[label] for label in self.labels.result)

    def finish(self, inputs: Inputs, *sums: jax.Array) -> jax.Array:
        """Does in JAX what a kernel would have done to the sums of each product."""
        if not self.epilogue:
            return convert(sums[0], self.result_dtype)
        terms = self.terms_beside(sums[0], inputs)
        return self.rounded(inputs, evaluate(self.epilogue.steps, [sums[0], *terms, *sums[1:]]))

    def rounded(
        self, inputs: Inputs, values: jax.Array, dtype_for: ResultDType | None = None
    ) -> jax.Array:
        """Turns what the epilogue gave into the result, which is zero for tokens of no group."""
        values = self.zero_outside(inputs, values)
        return convert(values, dtype_for(values.dtype) if dtype_for else self.result_dtype)

    def with_terms(self, inputs: Inputs, sums: Sequence[jax.Array]) -> list[jax.Array]:
        """What the activation takes. No gradient comes back through tokens of no group."""
        assert self.epilogue
        values = self.epilogue.with_terms(sums, self.terms_beside(sums[0], inputs))
        return [self.zero_outside(inputs, each) for each in values]

    def zero_outside(self, inputs: Inputs, values: jax.Array) -> jax.Array:
        if not (inputs.groups and self.labels.selected):
            return values
        return inputs.groups.zero_outside(values, self.labels.result.index(self.labels.ragged[1]))

    def terms_beside(self, sums: jax.Array, inputs: Inputs) -> list[jax.Array]:
        labelled = zip(inputs.terms, self.labels.terms, strict=True)
        return [self.beside(sums, inputs, *each) for each in labelled]

    def beside(self, sums: jax.Array, inputs: Inputs, term: jax.Array, own: str) -> jax.Array:
        """As `beside`, and each token gets its own group's part of the term."""
        labels = self.labels
        if inputs.groups and labels.selected and labels.selected in own:
            token = labels.ragged[1]
            # The gradient adds up over a group's tokens, in the type that the term has here.
            wide = term.astype(self.epilogue.dtype if self.epilogue else self.sum_dtype)
            tokens = sums.shape[labels.result.index(token)]
            term = inputs.groups.for_each_token(wide, own.index(labels.selected), tokens)
            own = own.replace(labels.selected, token)
        return beside(sums, labels.result, term, own)

    def __str__(self) -> str:
        """For printed jaxprs."""
        a, b, result, terms, ragged = self.labels
        text = f"{a},{b}->{result}" + "".join(f" with [{term}]" for term in terms)
        return f"{text} ragged [{ragged}]" if ragged else text


def beside(sums: jax.Array, sum_labels: str, term: jax.Array, labels: str) -> jax.Array:
    """The term with the rank of `sums`, and on an Explicit mesh with their sharding."""
    sharding = jax.typeof(sums).sharding
    if sharding.mesh.explicit_axes:
        entries = [sharding.spec[sum_labels.index(label)] for label in labels]
        term = jax.sharding.reshard(term, sharding.update(spec=PartitionSpec(*entries)))
    return align(term, labels, sum_labels)


def align(array: jax.Array, labels: str, wanted: str) -> jax.Array:
    """Puts `array` in the order of `wanted`, with an axis of one for each label that it lacks."""
    ordered = array.transpose([labels.index(label) for label in wanted if label in labels])
    lacking = [axis for axis, label in enumerate(wanted) if label not in labels]
    return jax.lax.expand_dims(ordered, lacking) if lacking else ordered


def without_unit_axes(array: jax.Array, labels: str, order: str) -> tuple[jax.Array, str]:
    """A term that broadcasts along its axes of one, with the other axes in the result's order."""
    unit = [axis for axis, size in enumerate(array.shape) if isinstance(size, int) and size == 1]
    rest = "".join(label for axis, label in enumerate(labels) if axis not in unit)
    ordered = "".join(label for label in order if label in rest)
    return jax.lax.squeeze(array, unit).transpose([rest.index(label) for label in ordered]), ordered


def values_of(operand: Operand | None) -> Any:
    """As they are stored."""
    return operand.codes if isinstance(operand, Quantized) else operand


def extra_pass(description: str) -> AbstractContextManager[None]:
    """Names what XLA does beside the kernel, for profiles and for `explain`.

    If the code in its scope moves no data, then no pass is reported.
    """
    return jax.named_scope(PASS_PREFIX + description)
