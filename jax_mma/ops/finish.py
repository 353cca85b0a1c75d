"""Applies an epilogue to labelled sums in plain JAX, where no kernel has done so."""

import jax

from jax_mma.arrays.convert import convert
from jax_mma.ops import epilogue as fusion
from jax_mma.ops import reference
from jax_mma.ops.spec import Activation, Definition, Labels, Spec, align


def finish(spec: Spec, sums: jax.Array, terms: tuple[jax.Array, ...]) -> jax.Array:
    """What the kernel does to its sums, in JAX."""
    if spec.epilogue:
        labels = spec.labels
        aligned = [
            _beside(sums, labels.result, *each) for each in zip(terms, labels.terms, strict=True)
        ]
        sums = fusion.evaluate(spec.epilogue, [sums, *aligned])
    return convert(sums, spec.result_dtype)


def apply_terms(
    definition: Definition, labels: Labels, sums: jax.Array, terms: tuple[jax.Array, ...]
) -> jax.Array:
    named = {
        name: _beside(sums, labels.result, term, own)
        for name, term, own in zip(definition.term_names, terms, labels.terms, strict=True)
    }
    return reference.with_terms(sums, named, definition.dtype)


def activate(activation: Activation | None, values: jax.Array) -> jax.Array:
    result: object = activation(values) if activation else values
    if not isinstance(result, jax.Array):
        raise TypeError(
            f"The activation returned a {type(result).__name__}, but must return one JAX array. "
            "Do anything else to matmul's result."
        )
    return result


def _beside(sums: jax.Array, sum_labels: str, term: jax.Array, term_labels: str) -> jax.Array:
    """A term with the rank of `sums`, and on an Explicit mesh their sharding."""
    sharding = jax.typeof(sums).sharding
    if sharding.mesh.explicit_axes:
        entries = [sharding.spec[sum_labels.index(label)] for label in term_labels]
        term = jax.sharding.reshard(
            term, sharding.update(spec=jax.sharding.PartitionSpec(*entries))
        )
    return align(term, term_labels, sum_labels)
