"""Pruning and quantization that take a layer's inputs into account. See docs/pruning.md."""

from jax_mma.pruning.methods import gptq, sparsegpt, wanda
from jax_mma.pruning.model import compress_model
from jax_mma.pruning.report import LayerReport, Report
from jax_mma.pruning.statistics import Statistics, calibrate, output_error
from jax_mma.pruning.tree import prune_tree

__all__ = [
    "LayerReport",
    "Report",
    "Statistics",
    "calibrate",
    "compress_model",
    "gptq",
    "output_error",
    "prune_tree",
    "sparsegpt",
    "wanda",
]
