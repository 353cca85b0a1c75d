"""The timing core, and rehearsals of the GPU run on the emulator."""

import json
import os
import subprocess
import sys
from itertools import islice

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import gpu_run, report, rows, run
from benchmarks.job import Job
from jax_mma import Tuning, bench, timing
from tests.emulator.build import machine_library
from tests.support.paths import ROOT


def rehearse(folder, *options):
    machine_library()  # its first build could outlast a step's limit
    command = [sys.executable, "-m", "benchmarks.gpu_run", folder, "--emulate", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return done, json.loads((folder / "summary.json").read_text())["stages"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 8, 8), "positive"),
        ((8, 8, 8, "bf16"), "Use one of dense_bf16"),
        ((8, 8, 7), "sparse_bf16 has groups of 4 along k. Use k=8"),
        ((8, 8, 132, "sparse_int4"), "groups of 128 along k. Use k=256"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bench.compare(*arguments)


@pytest.mark.parametrize("wrong", [0, np.nan, np.inf])
def test_one_wrong_element_fails_the_check(wrong):
    expected = jnp.ones((64, 64))
    tolerance = bench.FORMATS["sparse_fp8"].tolerance(28672)
    bench.check(expected + 2**-8, expected, tolerance)
    with pytest.raises(RuntimeError, match="wrong"):
        bench.check(expected.at[63, 5].set(wrong), expected, tolerance)


def test_weights_rotate_through_several_caches():
    weight = jnp.zeros(2**26, jnp.uint8)
    addresses = [each.unsafe_buffer_pointer() for each in islice(timing.rotation(weight), 8)]
    assert len(set(addresses)) == 4
    assert addresses[:4] == addresses[4:]


def test_kernel_records_are_divided_among_calls():
    assert timing.sums_per_call([1, 2, 10, 20], 2) == [3, 30]
    for records in ([], [1, 2, 10]):
        with pytest.raises(RuntimeError, match="recorded"):
            timing.sums_per_call(records, 2)


def test_every_format_has_a_row_and_every_target_all_weights():
    weights = rows.weight_shapes(seed=0, rehearsal=False)
    planned = rows.benchmark_rows(weights)
    assert set(bench.FORMATS) <= {row.case for row in planned}
    assert weights != rows.weight_shapes(seed=1, rehearsal=False)
    for target in rows.TARGETS:
        shapes = {(row.n, row.k) for row in planned if target.covers(*row[:2])}
        assert len(shapes) == 6 if target.case.startswith("grouped") else shapes == set(weights)


def test_a_target_is_not_met_with_rows_missing():
    def line(*ours):
        row = {"case": "sparse_bf16", "m": 1, "n": 8, "k": 8, "jnp_bf16_us": 8, "errors": {}}
        measured = [row | {"ours_us": us, "peers_us": {"slow": 9, "fast": 3}} for us in ours]
        results = dict.fromkeys(("device", "commit", "clock", "rehearsal", "planned_rows"))
        table = report.table(results | {"rows": measured, "errors": {}})
        return next(each for each in table.splitlines() if "1 to 128" in each)

    # Eight weights, at 1, 16, 64 and 128 tokens.
    assert "4.00 meets 1.70 (32 of 32)" in line(*[1, 4] * 16)
    assert "1.41 misses 1.50 (32 of 32)" in line(*[1, 4.5] * 16)
    assert "4.00 so far meets 1.70 (2 of 32)" in line(1, 4)
    assert "4.00 so far meets 1.70 (31 of 32)" in line(*[2] * 31, None)


def test_a_peer_that_lost_a_worker_is_left_out_of_like_rows():
    lost, like, other = (rows.Row("sparse_bf16", m, n, 8) for m, n in ((1, 8), (1, 16), (2, 8)))
    job = Job({lost: {}, like: {}, other: {}}, emulate=False, planted_hang=None, kernel_seconds=10)
    run.avoid(job, lost, "peer", "It hung.")
    assert ["peer" in errors for errors in job.rows.values()] == [True, True, False]


@pytest.mark.share
def test_a_hung_kernel_loses_only_its_row(tmp_path):
    options = "--weights 128x256 --tokens 1 --cases dense_bf16 sparse_bf16"
    options += " --plant-hang dense_bf16 --kernel-seconds 3"
    done, _ = rehearse(tmp_path, "--stages", "benchmarks", f"--benchmark-options={options}")
    hung, sound = json.loads((tmp_path / "rehearsal_h100.json").read_text())["rows"]
    assert hung["ours_us"] is None
    assert "hung" in hung["errors"]["ours"]
    assert sound["ours_us"] > 0
    assert sound["jnp_bf16_us"] > 0
    assert done.returncode == 1
    assert "REHEARSAL" in done.stdout


SUITE = """
import ctypes

from benchmarks import hardware

def test_hang():
    ctypes.PyDLL(None).pause()  # which keeps the GIL

def test_fault():
    hardware.device_works = lambda: False
    raise RuntimeError("illegal address")

def test_sound():
    assert hardware.device_works()
"""


@pytest.mark.share
def test_a_hang_or_a_fault_loses_only_its_test(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    outcomes = tmp_path / "outcomes.jsonl"
    command = [*gpu_run.pytest_command(outcomes, 2), "--numprocesses=1", "test_suite.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=120)
    assert gpu_run.count_outcomes(outcomes)["tests"] == {"failed": 2, "passed": 1}
    assert "illegal address" in outcomes.read_text()


@pytest.mark.sweep
def test_every_stage_and_every_case(tmp_path):
    chosen = ["card", "lane_maps", "first_use", "conformance", "benchmarks"]
    options = ["-k", "lane_maps or scan", "--seconds=3000"]
    done, stages = rehearse(tmp_path, "--stages", *chosen, *options)
    assert done.returncode == 0, done.stdout
    assert list(stages) == chosen
    results = json.loads((tmp_path / "rehearsal_h100.json").read_text())
    assert len(results["rows"]) == results["planned_rows"]


@pytest.mark.sweep
def test_tuning_times_the_pick_among_the_others(tmp_path):
    options = "--benchmark-options=--weights 256x512 --tokens 16 --cases sparse_bf16"
    rehearse(tmp_path, "--stages", "tuning", options)
    [entry] = Tuning.load(tmp_path / "rehearsal_tuning.json")
    assert entry.microseconds(entry.default) and len(entry.timings) > 4
