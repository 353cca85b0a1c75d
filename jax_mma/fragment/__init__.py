"""The register fragments of one matrix instruction, after MLIR's MMAMatrix.

    a, b, c = (fragment.load(x, name, role) for x, role in zip(tiles, "ABC"))
    result = fragment.store(fragment.mma(a, b, c))

On a GPU that has the instruction, `mma` runs it. Elsewhere it follows the catalog.
"""

from jax_mma.fragment.elementwise import map
from jax_mma.fragment.lookup import instruction
from jax_mma.fragment.memory import load, load_index, store
from jax_mma.fragment.product import mma
from jax_mma.fragment.types import Fragment, SparseIndex

__all__ = ["Fragment", "SparseIndex", "instruction", "load", "load_index", "map", "mma", "store"]
