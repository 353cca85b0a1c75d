"""Dense, 2:4-sparse and quantized matrix products for JAX, on our own GPU kernels."""

from jax_mma import fragment, isa, pruning, testing
from jax_mma.api import dot_general, explain, matmul, ragged_dot
from jax_mma.arrays.indexing import concatenate
from jax_mma.arrays.placement import shardings
from jax_mma.arrays.quantized import Quantized, quantize
from jax_mma.arrays.sparse import SparseMatrix, compress, prune
from jax_mma.checkpoint import load, save
from jax_mma.explanation import Explanation
from jax_mma.ops.primitive import products_saveable
from jax_mma.rewriting import rewrite
from jax_mma.runtime.device import export_checks
from jax_mma.tuning import Tuning, tune

__all__ = [
    "Explanation",
    "Quantized",
    "SparseMatrix",
    "Tuning",
    "compress",
    "concatenate",
    "dot_general",
    "explain",
    "export_checks",
    "fragment",
    "isa",
    "load",
    "matmul",
    "products_saveable",
    "prune",
    "pruning",
    "quantize",
    "ragged_dot",
    "rewrite",
    "save",
    "shardings",
    "testing",
    "tune",
]
