"""Trees of parameters that hold compressed matrices."""

import jax

from jax_mma.arrays.base import StructuredMatrix


def is_matrix(leaf):
    return isinstance(leaf, StructuredMatrix)


def expanded(params):
    return jax.tree.map(lambda x: x.todense() if is_matrix(x) else x, params, is_leaf=is_matrix)
