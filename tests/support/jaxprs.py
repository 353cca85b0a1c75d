"""What a traced program does with compressed weights."""

import jax
from jax.extend.core import jaxprs_in_params


def equations(jaxpr):
    """Those of inner jaxprs too."""
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield equation
        if equation.primitive.name != "jax_mma_matmul":
            for inner in jaxprs_in_params(equation.params):
                yield from equations(inner)


def products(function, *arguments):
    """The Spec of each of our products in the function."""
    traced = equations(jax.make_jaxpr(function)(*arguments))
    return [each.params["spec"] for each in traced if each.primitive.name == "jax_mma_matmul"]


def primitives(function, *arguments):
    return {each.primitive.name for each in equations(jax.make_jaxpr(function)(*arguments))}
