"""An elementwise function as data, which can be hashed, rendered as C++ and replayed in JAX."""

from typing import Literal, NamedTuple, cast

ValueType = Literal["float32", "float64", "int32", "bool"]


class Step(NamedTuple):
    """One operation on the results of earlier steps.

    `operation` is the name of a `jax.lax` primitive, "input" or "constant". `number` is an input's
    position (the sum, then the terms), a constant's bits, or the exponent of "integer_pow".
    """

    operation: str
    type: ValueType
    arguments: tuple[int, ...] = ()
    number: int = 0


# The first step is the sum, and the last the result.
Expression = tuple[Step, ...]


def identity(type_name: str) -> Expression:
    return (Step("input", cast(ValueType, type_name)),)
