"""What only a second process can show: the caches, several hosts, and a clean import."""

import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from jax_mma.compiler import cache
from tests.support.paths import ROOT


def start(code, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        cwd=ROOT,
        env=os.environ
        | {"JAX_PLATFORMS": "cpu"}
        | {name: str(value) for name, value in environment.items()},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output(process):
    try:
        printed, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return printed.splitlines()[-1]


def on_two_hosts(code):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [start(code, address, index) for index in range(2)]
    try:
        return [output(host) for host in hosts]
    finally:
        for host in hosts:
            host.kill()


def test_importing_starts_no_backend_and_loads_no_driver():
    code = """
        import jax_mma, jax._src.xla_bridge as bridge
        libraries = open("/proc/self/maps").read()
        loaded = any(name in libraries for name in ("libcuda.", "libnvrtc", "libamdhip"))
        print(bridge.backends_are_initialized(), loaded)
    """
    assert output(start(code)) == "False False"


SHARDED_LAYER = """
    import sys, jax, jax.numpy as jnp, jax_mma
    from jax.sharding import AxisType, PartitionSpec as P
    jax.config.update("jax_num_cpu_devices", 2)
    hits = []
    jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))

    with jax.set_mesh(jax.make_mesh((2,), ("model",), (AxisType[sys.argv[1]],))):
        w = jax.device_put(jax_mma.prune(-jnp.ones((32, 4), "bfloat16")), P("model"))
        x, report = jnp.ones((1, 32), "bfloat16"), []
        for name in sys.argv[2:]:
            activation = {"none": None, "relu": jax.nn.relu, "abs": jnp.abs}[name]
            layer = jax.jit(lambda x, w: jax_mma.matmul(x, w, activation=activation))
            hits.clear()
            result = layer(x, w)
            report.append((any(hits), int(jax.device_get(result)[0, 0])))
    print(report)
"""


@pytest.mark.parametrize("axis_type", ["Auto", pytest.param("Explicit", marks=pytest.mark.share)])
def test_the_persistent_cache_hits_and_never_returns_another_calls_program(tmp_path, axis_type):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": axis_type == "Auto",
    }
    assert output(start(SHARDED_LAYER, axis_type, "relu", **settings)) == "[(False, 0)]"
    second = output(start(SHARDED_LAYER, axis_type, "none", "abs", "relu", **settings))
    assert second == "[(False, -16), (False, 16), (True, 0)]"


def test_two_hosts_split_k():
    code = """
        import sys, jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 2)
        address = sys.argv[1]
        jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
        import jax_mma
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        from tests.emulator import emulate, launch_count
        from tests.support.oracle import assert_exact, f64, masked, small_integers

        random = np.random.default_rng(0)
        x, w = small_integers(random, (4, 128)), masked(random, small_integers(random, (128, 8)))
        for axis_type in (AxisType.Auto, AxisType.Explicit):
            mesh = jax.make_mesh((4,), ("model",), (axis_type,))
            on_host = jax.device_get(jax_mma.compress(w))
            weight = jax.device_put(on_host, NamedSharding(mesh, P("model")))
            with emulate("sm_90"), jax.set_mesh(mesh):
                result = jax_mma.matmul(x, weight, bias=1.0, activation=jax.nn.relu)
            assert_exact(result.addressable_data(0), (f64(x) @ f64(w) + 1).clip(0))
        print(launch_count())
    """
    assert on_two_hosts(code) == ["4", "4"]


@pytest.mark.share
def test_hosts_whose_clocks_disagree_get_one_table_and_one_program():
    code = """
        import hashlib, sys, jax, jax.numpy as jnp
        address, index = sys.argv[1], int(sys.argv[2])
        jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
        import jax_mma
        from jax.sharding import PartitionSpec as P
        from tests.support.clocks import clock_that_favours

        product, clock = jax.jit(jax_mma.matmul), clock_that_favours(["xla", "cpu"][index], 0.5)
        x, w = jax.device_get((jnp.ones((4, 128)), jax_mma.prune(jnp.ones((128, 32)))))
        with jax.set_mesh(jax.make_mesh((2,), ("model",))):
            w = jax.device_put(w, P("model"))
            with jax_mma.tune(product, x, w, clock=clock) as table:
                program = product.lower(x, w).as_text()
                assert (jax.device_get(product(x, w)) == 64).all()
        digest = hashlib.sha256((table.to_json() + program).encode()).hexdigest()
        print(len(table), "jax_mma_multiply" in program, digest)
    """
    first, second = on_two_hosts(code)
    assert first == second and first.startswith("1 False ")


@pytest.mark.share
def test_a_table_from_the_environment_is_part_of_the_persistent_caches_key(tmp_path):
    code = """
        import sys, jax, jax.numpy as jnp, jax_mma
        from jax.sharding import AxisType, PartitionSpec as P
        from tests.support.clocks import clock_that_favours
        jax.config.update("jax_num_cpu_devices", 2)
        with jax.set_mesh(jax.make_mesh((2,), ("model",), (AxisType.Auto,))):
            x = jnp.ones((1, 32))
            w = jax.device_put(jax_mma.prune(jnp.ones((32, 4))), P("model"))
            program = jax.jit(jax_mma.matmul).lower(x, w).compile().as_text()
            if len(sys.argv) > 1:
                clock = clock_that_favours("xla", 0.5)
                jax_mma.tune(jax_mma.matmul, x, w, clock=clock).save(sys.argv[1])
        print("jax_mma_multiply" in program)
    """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": True,
    }
    assert output(start(code, tmp_path / "table.json", **cache)) == "True"
    assert output(start(code, JAX_MMA_TUNING=tmp_path / "table.json", **cache)) == "False"


def test_eight_threads_make_their_first_products_at_once():
    code = """
        import threading, numpy as np, jax_mma
        from concurrent.futures import ThreadPoolExecutor
        from tests.emulator import emulate
        from tests.support.oracle import assert_exact, f64, small_integers

        together = threading.Barrier(8)

        def work(seed):
            random = np.random.default_rng(seed)
            together.wait()
            with emulate(["sm_90", "gfx942"][seed % 2], cores=8):
                for _ in range(10):
                    x, w = (small_integers(random, (8, 64 + 8 * (seed // 4))) for _ in range(2))
                    result = jax_mma.matmul(x, w, transpose_b=True, backend="mma")
                    assert_exact(result, f64(x) @ f64(w).T)
            return seed

        with ThreadPoolExecutor(8) as threads:
            print(len(list(threads.map(work, range(8)))))
    """
    assert output(start(code)) == "8"


@pytest.mark.share
def test_eight_processes_share_the_kernel_cache(tmp_path):
    code = """
        import warnings
        from jax_mma.compiler import cache
        warnings.simplefilter("error")
        print("ready", flush=True)
        input()
        for turn in range(200):
            payload = bytes([turn % 4]) * 50_000
            cache.write(payload, turn % 4)
            assert cache.read(turn % 4) == payload
        print("whole")
    """
    writers = [start(code, JAX_MMA_CACHE_DIR=tmp_path) for _ in range(8)]
    for each in writers:
        each.stdout.readline()
    for each in writers:
        print(file=each.stdin, flush=True)
    assert [output(each) for each in writers] == ["whole"] * 8
    assert len(list(tmp_path.iterdir())) == 4


# Past the limit a write stops short, and then fails or, with the default action, kills the process.
WRITE_PAST_A_LIMIT = """
    import resource, signal, sys, warnings
    from jax_mma.compiler import cache
    cache.write(b"old", "key")
    signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    with warnings.catch_warnings(record=True) as warned:
        cache.write(bytes(2000), "key")
    print(warned[0].message)
"""


def test_a_full_disk_costs_only_time_and_keeps_no_partial_file(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_MMA_CACHE_DIR", str(tmp_path))
    assert "JAX_MMA_CACHE_DIR" in output(start(WRITE_PAST_A_LIMIT, "SIG_IGN"))
    assert cache.read("key") == b"old"
    assert len(list(tmp_path.iterdir())) == 1


def test_a_writer_that_is_killed_damages_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_MMA_CACHE_DIR", str(tmp_path))
    writer = start(WRITE_PAST_A_LIMIT, "SIG_DFL")
    writer.communicate(timeout=240)
    assert writer.returncode == -signal.SIGXFSZ
    assert cache.read("key") == b"old"
    # What it left counts towards the limit.
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    cache.write(b"new", "other")
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) <= 1000
