"""`tune` finds every product, and chooses by what its clock says."""

import json
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_mma
from jax_mma.cli import main
from jax_mma.runtime.table import XLA, describe_choices
from jax_mma.tuning import Recorder, measure
from tests.emulator import Fault, emulate, launch_count
from tests.support.clocks import clock_that_favours
from tests.support.oracle import assert_exact, f64, masked, small_integers

tune = partial(jax_mma.tune, progress=False)


@pytest.fixture
def layer(random):
    x, dense = small_integers(random, (16, 512)), masked(random, small_integers(random, (512, 256)))
    return x, jax_mma.compress(dense), f64(x) @ f64(dense)


def test_the_fastest_candidate_runs_and_every_time_is_kept(layer):
    x, w, expected = layer
    with emulate("sm_90"):
        default = jax_mma.explain(x, w)
        [entry] = table = tune(jax_mma.matmul, x, w, clock=clock_that_favours("split 1", 0.5))
        assert 7 <= len(entry.timings) <= 9 and entry.microseconds(XLA)
        assert dict(entry.default) == default.config.choices != dict(entry.chosen)
        with table:
            tuned = jax_mma.explain(x, w)
            assert_exact(jax_mma.matmul(x, w), expected)
            pinned = jax_mma.explain(x, w, instruction=default.instruction)
    assert (default.source, tuned.source, pinned.source) == ("model", "table", "pin")
    assert tuned.config.choices == dict(entry.chosen) and tuned.config.split_k == 1
    assert str(table).splitlines()[1].split()[-2:] == ["2.00x", "2.00x"]
    assert describe_choices(entry.chosen) in str(table)


@pytest.mark.parametrize(("share", "backend_name"), [(0.96, "mma"), (0.95, "xla")])
def test_the_default_gives_way_only_to_five_percent(layer, share, backend_name):
    x, w, _ = layer
    with tune(jax_mma.matmul, x, w, clock=clock_that_favours("xla", share)):
        assert jax_mma.explain(x, w).backend == backend_name
        assert jax_mma.explain(x, w, backend="mma").backend == "mma"


def test_a_table_is_part_of_jits_key(layer, monkeypatch):
    monkeypatch.setattr(measure, "_MAX_CONFIGS", 1)
    x, w, expected = layer
    product = jax.jit(jax_mma.matmul)
    with emulate("sm_90"):
        table = tune(product, x, w, clock=clock_that_favours("xla", 0.5))
        for context, launches in [(nullcontext(), 1), (table, 0), (nullcontext(), 1)]:
            before = launch_count()
            with context:
                assert_exact(product(x, w), expected)
            assert launch_count() - before == launches


def test_a_candidate_that_disagrees_with_xla_is_never_chosen(layer, monkeypatch):
    monkeypatch.setattr(measure, "_MAX_CONFIGS", 1)
    fault = Fault("common/epilogue.cuh", "(accumulator), widen", "(accumulator) + 1, widen")
    with emulate("sm_90", fault=fault), pytest.warns(RuntimeWarning, match="disagrees with XLA"):
        [entry] = tune(jax_mma.matmul, *layer[:2], clock=clock_that_favours("sm90", 0.1))
    assert entry.chosen == XLA


def products_of(f, *args):
    with Recorder() as recorder:
        jax.jit(f).lower(*args).compile()
    return sorted((problem.m, problem.n, problem.k) for problem, _ in recorder.products)


def test_backward_and_scanned_products_are_found_once_each():
    def loss(weights, x):
        y, _ = jax.lax.scan(lambda x, w: (jax_mma.matmul(x, w), None), x, weights)
        return y.astype(jnp.float32).sum()

    weights, x = jnp.ones((3, 64, 64), jnp.bfloat16), jnp.ones((8, 64), jnp.bfloat16)
    with emulate("sm_90"):
        for _ in range(2):  # The second time, JAX has every trace in its caches.
            assert products_of(jax.grad(loss), weights, x) == [
                (8, 64, 64),
                (8, 64, 64),
                (64, 64, 8),
            ]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_product_is_tuned_for_one_devices_share(layer, axis_type):
    x, w, expected = layer
    product = jax.jit(jax_mma.matmul)
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (axis_type,))):
        w = jax.device_put(w, P("model"))
        [entry] = table = tune(product, x, w, clock=clock_that_favours("xla", 0.5))
        assert (entry.problem.m, entry.problem.n, entry.problem.k) == (16, 256, 128)
        assert "jax_mma_multiply" in product.lower(x, w).compile().as_text()
        with table:
            assert "jax_mma_multiply" not in product.lower(x, w).compile().as_text()
            assert_exact(product(x, w), expected)


@pytest.mark.parametrize(
    ("token_type", "store", "options"),
    [
        ("float32", jax_mma.prune, {"activation": jnp.log, "c": np.ones((4, 64), np.float32)}),
        ("int8", lambda w: jax_mma.prune(w).astype("int8"), {"alpha": 3}),
        ("bfloat16", lambda w: jax_mma.quantize(jax_mma.prune(w), "int4", group_size=32), {}),
        ("float16", lambda w: jax_mma.quantize(jax_mma.prune(w), "float6_e2m3fn"), {}),
    ],
)
def test_on_the_cpu_it_measures_for_real(capsys, token_type, store, options):
    x = jax.ShapeDtypeStruct((4, 128), token_type)
    w = jax.eval_shape(store, jax.ShapeDtypeStruct((128, 64), "float32"))
    [entry] = jax_mma.tune(partial(jax_mma.matmul, **options), x, w)
    assert [dict(each.choices)["family"] for each in entry.timings] == ["xla", "cpu"]
    assert all(0 < each.microseconds < 1e6 for each in entry.timings)
    assert "Tuning: 100%" in capsys.readouterr().err


def test_it_works_under_strict_settings():
    x, w = jnp.ones((4, 64)), jax_mma.quantize(jnp.ones((64, 32)), jnp.int8)
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        assert len(jax_mma.tune(jax_mma.matmul, x, w, progress=False)) == 1


@pytest.mark.share
@pytest.mark.parametrize("is_ragged", [False, True])
def test_gates_and_experts_are_tuned(is_ragged):
    pair = (jax_mma.prune(jnp.ones((3, 256, 64), jnp.bfloat16)),) * 2
    x, sizes = jnp.ones((16, 256), jnp.bfloat16), {"group_sizes": jnp.array([9, 0, 7])}
    product = partial(jax_mma.ragged_dot, **sizes) if is_ragged else jax_mma.matmul
    with emulate("sm_90"):
        [entry] = table = tune(partial(product, activation=jnp.subtract), x, pair)
        assert len(entry.timings) > 2
        with table:
            options = {"activation": jnp.subtract, **(sizes if is_ragged else {})}
            assert jax_mma.explain(x, pair, **options).source == "table"


def test_a_program_without_a_choice_gives_an_empty_table():
    table = tune(jax_mma.matmul, jnp.ones((4, 8), jnp.complex64), jnp.ones((8, 4)))
    assert len(table) == 0 and "No product" in str(table)


def test_the_command_tunes_shapes_and_scripts_into_one_file(tmp_path, capsys):
    output, script = tmp_path / "table.json", tmp_path / "model.py"
    script.write_text(
        "import sys, jax.numpy as jnp, jax_mma\n"
        "jnp.ones((int(sys.argv[1]), 64)) @ jax_mma.prune(jnp.ones((64, 32)))\n"
        "sys.exit(0)\n"
    )
    assert main(["tune", "2", "64", "128", "--formats", "sparse_bf16", "-o", str(output)]) == 0
    assert main(["tune", "-o", str(output), str(script), "3"]) == 0
    entries = json.loads(output.read_text())["entries"]
    assert [each["problem"]["a"]["mn"] for each in entries] == [2, 3]
    assert "over XLA" in capsys.readouterr().out
    assert main(["tune", "2", "64", "-o", str(output)]) == 2
    assert "neither a script nor three sizes" in capsys.readouterr().err
