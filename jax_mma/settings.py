"""What jax_mma reads from the environment, and what a block of code can override."""

import os
import shutil
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax

# The CPU kernel's instruction set, or None for the best that the processor has. Like JAX's own
# flags, the variable is read once. `with cpu_vectors("avx2"):` overrides it, and is part of jit's
# cache key.
cpu_vectors = jax.make_user_context(os.environ.get("JAX_MMA_CPU_VECTORS") or None)

# The Tuning of the innermost `with table:`. Outside any, the one in this file applies.
tuning = jax.make_user_context(None)
TUNING_FILE = os.environ.get("JAX_MMA_TUNING") or None

pin = jax.make_user_context(None)


def pinned(**choices: Any) -> AbstractContextManager[None]:
    """For tests: within it, a kernel with these `choices` runs wherever one fits.

    They add to the choices of an enclosing block.
    """
    return pin(tuple((dict(pin.value or ()) | choices).items()))


def cache_directory() -> Path:
    """Where compiled kernels are kept."""
    if chosen := os.environ.get("JAX_MMA_CACHE_DIR"):
        return Path(chosen)
    # For a user with no home folder the "~" stays, and must not become a folder in the working one.
    default = Path("/", os.path.expanduser("~/.cache"))  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or default) / "jax_mma"


def clang() -> Path | None:
    """The compiler for AMD kernels, in place of the one in the ziglang wheel."""
    chosen = os.environ.get("JAX_MMA_CLANG")
    # It runs in a temporary folder.
    return Path(shutil.which(chosen) or chosen).absolute() if chosen else None
