"""Pruning to 2:4 that takes a layer's inputs into account. docs/pruning.md shows the route."""

from jax_mma.pruning.methods import sparsegpt, wanda
from jax_mma.pruning.statistics import Statistics, calibrate, output_error
from jax_mma.pruning.tree import LayerReport, Report, prune_tree

__all__ = [
    "LayerReport",
    "Report",
    "Statistics",
    "calibrate",
    "output_error",
    "prune_tree",
    "sparsegpt",
    "wanda",
]
