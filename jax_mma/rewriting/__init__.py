"""Runs a function that was written for dense arrays on compressed weights.

The function is traced with an ordinary array for each weight. The interpreter then evaluates that
jaxpr with the weights themselves: `moves` notes what happens to one on its way, `calls` carries it
into inner jaxprs, and `products` multiplies by it. Everything else runs as it was traced.
"""

from jax_mma.rewriting.function import rewrite

__all__ = ["rewrite"]
