"""The places where the conformance suite runs. `-k gpu` selects the tests of one."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import jax
import pytest

import jax_mma
from jax_mma.plan.cpu import INSTRUCTION_SETS, WEIGHT_TYPES
from jax_mma.runtime.cpu import supported_instruction_sets
from jax_mma.runtime.device import current_device, local_gpus
from jax_mma.settings import cpu_vectors, pinned
from tests.emulator import emulate


def pinned_tile(tile_m, tile_n, cluster_m=1, cluster_n=1, split_k=1, swap_ab=True):
    """By default the right operand is A, as the weight is in `x @ w`."""
    return pinned(
        tile_m=tile_m,
        tile_n=tile_n,
        cluster_m=cluster_m,
        cluster_n=cluster_n,
        split_k=split_k,
        swap_ab=swap_ab,
    )


@dataclass(frozen=True)
class Backend:
    name: str
    platform: str
    runs_kernels: bool

    def matmul(self, a, b, **options):
        """Insists on a kernel where there are kernels, so that no test passes on a fallback."""
        return jax_mma.matmul(a, b, backend="mma" if self._insists(a, b) else "auto", **options)

    def ragged_dot(self, *arguments, **options):
        """Every place has a kernel for it, the CPU too. Its result is f32."""
        defaults = {"backend": "mma", "preferred_element_type": "float32"}
        return jax_mma.ragged_dot(*arguments, **defaults | options)

    def _insists(self, a, b):
        """The CPU kernel takes the gates of compressed weights."""
        is_gate = isinstance(b, tuple) and isinstance(
            b[0], jax_mma.SparseMatrix | jax_mma.Quantized
        )
        return self.runs_kernels or is_gate

    def devices(self, count):
        devices = jax.local_devices(backend=self.platform)
        if len(devices) < count:
            pytest.skip(f"needs {count} devices")
        return devices[:count]


class _CpuWithVectors(Backend):
    def _insists(self, a, b):
        """Insists on the CPU kernel for the weights that it takes."""
        sparse = {each.dtype.name for each in (a, b) if isinstance(each, jax_mma.SparseMatrix)}
        fits = sparse & {each.name for each in WEIGHT_TYPES}
        return bool(fits) or super()._insists(a, b)


@contextmanager
def _cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield Backend("cpu", "cpu", runs_kernels=False)


@contextmanager
def _cpu_with_vectors(name):
    if name not in supported_instruction_sets():
        pytest.skip(f"this processor lacks {name}")
    with _cpu(), cpu_vectors(name):
        yield _CpuWithVectors(f"vectors_{name}", "cpu", runs_kernels=False)


@contextmanager
def _emulator(target="sm_90"):
    # The empty pin keeps `auto` from handing a product to XLA as faster.
    # With few cores, small problems make a block go through several tiles.
    with _cpu(), emulate(target, cores=8), pinned():
        yield Backend("emulator", "cpu", runs_kernels=True)


@contextmanager
def _gpu():
    if not local_gpus():
        pytest.skip("there is no GPU")
    with pinned():
        yield Backend("gpu", "gpu", runs_kernels=True)


@contextmanager
def running_on(place, target):
    """The emulator or the GPU, for a test of one target's kernels.

    Hopper also has sm_80's instructions, and runs that target's tests on the warp_mma kernel.
    """
    if place == "emulator":
        with _emulator(target) as backend:
            yield backend
        return
    with _gpu() as backend, jax.default_device(local_gpus()[0]):
        own = current_device().target.name
        if own != target and (own, target) != ("sm_90", "sm_80"):
            pytest.skip(f"the GPU is not {target}")
        with pinned() if own == target else pinned(family="warp_mma"):
            yield backend


# "cpu" has the best of these already, so they run only in a sweep.
VECTOR_BACKENDS = {f"vectors_{name}": partial(_cpu_with_vectors, name) for name in INSTRUCTION_SETS}
BACKENDS = {"cpu": _cpu, "emulator": _emulator, "gpu": _gpu, **VECTOR_BACKENDS}
KERNEL_BACKENDS = ("emulator", "gpu")
