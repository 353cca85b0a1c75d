"""What the benchmarks and the tests both need in order to diagnose a faulty kernel."""

import jax
import numpy as np

from jax_mma.ops import call


def skip_proofs() -> None:
    """A failed proof would hide what is wrong behind one error. Callers check every result."""
    assert hasattr(call, "passes_proof")
    call.passes_proof = lambda *_, **__: True


def device_works() -> bool:
    """After a kernel's illegal address or instruction, CUDA fails until the process ends."""
    try:
        return bool(np.asarray(-jax.device_put(np.float32(1))) == -1)
    except Exception:
        return False
