import os
import tempfile
from contextlib import nullcontext
from pathlib import Path

# Before JAX starts. Without a GPU the CUDA plugin, which only compiles here, must not be a backend.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    # The suite compiles thousands of tiny programs, and runs each once.
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    )
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_cache = tempfile.TemporaryDirectory(prefix="jax_mma_tests_")
os.environ.setdefault("JAX_MMA_CACHE_DIR", _cache.name)

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from tests.support.backends import BACKENDS, KERNEL_BACKENDS, VECTOR_BACKENDS  # noqa: E402
from tests.support.sampling import thin_out  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.hookimpl(tryfirst=True)  # This must come before `-m` selects.
def pytest_collection_modifyitems(items):
    thin_out(items)
    for item in items:
        if item.get_closest_marker("share"):
            item.add_marker("sweep")


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.sweep] if name in VECTOR_BACKENDS else [])
        for name in BACKENDS
    ]
)
def backend(request):
    """Runs the test on the CPU, on the emulator and on a GPU if there is one."""
    with BACKENDS[request.param]() as entered:
        yield entered


@pytest.fixture(params=KERNEL_BACKENDS)
def kernel_backend(request):
    """Runs the test wherever the GPU kernels run."""
    with BACKENDS[request.param]() as entered:
        yield entered


@pytest.fixture(autouse=True)
def _default_to_the_cpu(request):
    """A test that asks for no backend behaves the same on a machine with a GPU."""
    asks = {"backend", "kernel_backend"} & set(request.fixturenames)
    with nullcontext() if asks else jax.default_device(jax.devices("cpu")[0]):
        yield
