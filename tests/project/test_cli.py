"""The `jax-mma` command."""

import re
import subprocess
import sys
import tomllib
from xml.etree import ElementTree

import pytest

from jax_mma import isa
from jax_mma.cli import check, info, main
from jax_mma.isa.target import TARGETS
from jax_mma.plan import evidence
from jax_mma.runtime.device import Device, unknown_target
from tests.emulator import Fault, emulate, launch_count
from tests.support.paths import ROOT

VOLTA = "mma.m8n8k4.f32.f16.f16"
SMFMAC = "v_smfmac_f32_16x16x32_f16"


@pytest.fixture
def jax_mma(capsys, monkeypatch):
    """Runs a command line, checks its exit status, and returns all that it printed."""
    monkeypatch.setenv("COLUMNS", "100")

    def run(line, status=0):
        actual_status = main(line.split())
        printed = "".join(capsys.readouterr())
        assert actual_status == status, printed
        return printed

    return run


def table(printed, heading, caption):
    """The cells of one table, with its parts joined."""
    text = printed.partition(heading)[2].partition(f"\n{caption}")[2].partition("\n\n")[0]
    rows = {}
    for number, cells in re.findall(r"^ *(\d+) \|(.*)", text, re.MULTILINE):
        rows.setdefault(int(number), []).extend(cells.split())
    return rows


def test_both_entry_points():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts == {"jax-mma": f"{main.__module__}:{main.__name__}"}
    command = [sys.executable, "-m", "jax_mma", "layout", "nonsense"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 2
    assert "jax-mma layout: No instruction fits 'nonsense'" in finished.stderr


def test_voltas_tables_are_those_of_the_ptx_manual(jax_mma):
    printed = jax_mma(f"layout {VOLTA}")
    assert "4 independent 8x8x4 products on different data" in printed
    for product in range(4):
        heading = f"in lanes {4 * product}-{4 * product + 3} and {4 * product + 16}-"
        a, b, c = (table(printed, heading, f"{role}{product}:") for role in "ABC")
        for t, h in ((t, h) for t in range(4) for h in range(2)):
            lane = 16 * h + 4 * product + t
            for i in range(4):
                assert a[t + 4 * h][i] == b[i][t + 4 * h] == f"{lane}:r{i // 2}.{i % 2 * 16}"
            for i in range(8):
                assert c[(t & 1) + (i & 2) + 4 * h][(i & 4) + (t & 2) + (i & 1)] == f"{lane}:r{i}"


@pytest.mark.parametrize(
    ("name", "heading", "caption", "row", "column", "cell"),
    [
        ("mma.sp.m16n8k32.f32.f16.f16", "selector=0", "index", 9, 5, "5:r0.20"),
        ("mma.sp.m16n8k32.f32.f16.f16", "selector=1", "index", 9, 5, "7:r0.20"),
        ("mma.sp.m16n8k64.s32.s8.s8", "== Index", "index", 9, 9, "7:r0.4"),
        (SMFMAC, "abid=2", "index", 3, 5, "35:r0.20"),
        ("v_mfma_f64_16x16x4_f64", "==", "C", 6, 15, "47:r2"),
        ("v_mfma_scale_f32_16x16x128_f8f6f4.e2m3.e2m1", "==", "A", 1, 102, "49:r1.4"),
    ],
)
def test_cells(jax_mma, name, heading, caption, row, column, cell):
    printed = jax_mma(f"layout {name}")
    assert table(printed, heading, caption)[row][column] == cell
    assert max(map(len, printed.splitlines())) <= 100


def test_operands_without_a_lane_map(jax_mma, tmp_path):
    wmma = "wmma.m16n16k16.f32.f16.f16"
    assert "no specified lane map" in jax_mma(f"layout {wmma}")
    assert "no specified lane map" in jax_mma(f"layout {wmma} --output {tmp_path}/x.svg", status=2)
    assert not list(tmp_path.iterdir())
    printed = jax_mma("layout wgmma.m64n8k16.f32.f16.f16")
    assert "B has no lane map" in printed
    assert re.findall(r"^(\w): ", printed, re.MULTILINE) == ["A", "C"]


def test_finding_an_instruction(jax_mma):
    def names(words):
        return [
            line.split()[0] for line in jax_mma(f"layout {words}").split("\n\n")[0].splitlines()
        ]

    assert names("") == [row.name for row in isa.instructions()]
    assert names("M8xN8xK4_B4") == [VOLTA, "mma.m8n8k4.f16.f16.f16"]
    assert names("gfx942 SMFMAC i8") == ["v_smfmac_i32_16x16x64_i8", "v_smfmac_i32_32x32x32_i8"]
    assert jax_mma("layout m8n8k4 f32").startswith(VOLTA)
    assert f"nearest names are {VOLTA}" in jax_mma("layout mma.m8n8k5.f32.f16.f16", status=2)


@pytest.mark.parametrize(
    ("words", "output", "message"),
    [
        ("m8n8k4", "x.svg", "3 instructions fit"),
        (VOLTA, "x.png", "Name it x.svg"),
        (VOLTA, "missing/x.svg", "No such file"),
    ],
)
def test_pictures_that_cannot_be_drawn(jax_mma, tmp_path, words, output, message):
    assert message in jax_mma(f"layout {words} --output {tmp_path / output}", status=2)
    assert not list(tmp_path.iterdir())


def test_the_documented_picture_is_current(jax_mma, tmp_path):
    jax_mma(f"layout {VOLTA} --output {tmp_path}/m8n8k4.svg")
    remedy = f"run `jax-mma layout {VOLTA} --output docs/m8n8k4.svg`"
    is_current = (tmp_path / "m8n8k4.svg").read_text() == (ROOT / "docs/m8n8k4.svg").read_text()
    assert is_current, remedy


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(row.name, marks=() if row.name == SMFMAC else pytest.mark.sweep)
        for row in isa.instructions()
        if row.family != "wmma"
    ],
)
def test_a_picture_has_the_cells_of_the_table(jax_mma, tmp_path, name):
    jax_mma(f"layout {name} --output {tmp_path}/x.svg")
    texts = list(ElementTree.parse(tmp_path / "x.svg").iterfind("{*}text"))
    drawn = [
        f"{texts[number - 1].text}:{text.text}"
        for number, text in enumerate(texts)
        if text.get("class") == "register"
    ]
    assert drawn
    assert sorted(drawn) == sorted(re.findall(r"\d+:r[\d.]+", jax_mma(f"layout {name}")))


def test_info_on_a_cpu(jax_mma):
    printed = jax_mma("info")
    assert re.search(r"^target: +cpu$", printed, re.MULTILINE)
    assert "| bfloat16 x bfloat16 | XLA | kernel |" in printed


def test_info_reports_evidence_and_a_missing_compiler(jax_mma, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_MMA_CLANG", str(tmp_path / "clang"))
    monkeypatch.setattr(info, "support_table", lambda names: f"the table of {names}")
    monkeypatch.setattr(evidence, "RUN_ON", {("wgmma", "sm_90"): ("H100",)})
    with emulate("gfx942"):
        printed = jax_mma("info")
    assert re.search(r"clang: +unusable: Cannot run .* `rocm` extra", printed)
    assert re.search(r"mfma: +\d+ instructions, compiled and emulated, not yet run", printed)
    assert re.search(r"device: +emulator", printed)
    assert "the table of ['gfx942']" in printed
    with emulate("sm_90"):
        printed = jax_mma("info")
    assert re.search(r"clang: +missing, and not needed", printed)
    assert re.search(r"wgmma: +\d+ instructions, run on H100\nmma: .* not yet run", printed)


def test_a_device_that_the_catalog_lacks(jax_mma, monkeypatch):
    for module in (info, check):
        monkeypatch.setattr(module, "current_device", lambda: Device(unknown_target("Radeon VII")))
    assert "no kernels for Radeon VII" in jax_mma("info")
    assert "No check on Radeon VII has fragment" in jax_mma("check fragment", status=2)


def test_check_on_a_cpu(jax_mma):
    printed = jax_mma("check _bf16, 72")
    assert "dense_bf16, 72 tokens ... ok (XLA)" in printed
    assert "sparse_bf16, 72 tokens ... ok (CPU kernel)" in printed
    assert re.search(r"\n2 passed, 0 failed, \d+ not selected\n```\n$", printed)


def test_check_goes_on_after_a_planted_fault_and_reports_it(jax_mma):
    # The last index set is read from the wrong bits. The pinned GEMM does not use this kernel.
    fault = Fault("fragment/warp.cuh", "multiply<Config::kSet,", "multiply<Config::kSet % 3,")
    with emulate("gfx942", fault=fault):
        printed = jax_mma(f"check {SMFMAC}", status=1)
    progress, report = printed.split("```text")
    assert f"[1/2] fragment {SMFMAC} ... FAILED\n[2/2] matmul {SMFMAC} ... ok" in progress
    assert 'backend="xla"' in progress
    assert re.search(r"target: +gfx942.*clang: +clang version.*1 passed, 1 failed", report, re.S)
    assert re.search(rf"FAILED fragment {SMFMAC}\n.* of 256 elements are wrong, abid=3", report)


@pytest.mark.sweep
def test_check_finds_a_fault_in_the_gemm_kernel(jax_mma):
    fault = Fault("warp_mma/warp_tile.cuh", "metadata_[kFragmentM]);", "0x44444444);")
    with emulate("gfx942", fault=fault):
        assert f"FAILED matmul {SMFMAC}" in jax_mma(f"check {SMFMAC}", status=1)
        assert "FAILED format sparse_bf16" in jax_mma("check sparse_bf16 72", status=1)


def test_checks_that_fail_alike_share_their_message(jax_mma, monkeypatch):
    def compile(device, source):
        raise RuntimeError("There is no compiler.")

    monkeypatch.setattr(Device, "compile", compile)
    with emulate("sm_70", cores=3):
        printed = jax_mma("check fragment m8n8k4", status=1)
    assert "0 passed, 2 failed" in printed
    assert printed.count("RuntimeError: There is no compiler.") == 1


@pytest.mark.sweep
@pytest.mark.parametrize("target", [name for name in TARGETS if name != "cpu"])
def test_the_whole_check_passes_on_the_emulator(jax_mma, target):
    launches = launch_count()
    with emulate(target, cores=8):
        printed = jax_mma("check")
    for row in isa.instructions(target):
        assert f"fragment {row.name} ... ok" in printed
        assert f"matmul {row.name} ... ok" in printed
    assert launch_count() - launches > 2 * len(isa.instructions(target))


@pytest.mark.sweep
def test_the_whole_check_passes_on_the_cpu(jax_mma):
    assert " passed, 0 failed\n" in jax_mma("check")


def test_bench(jax_mma):
    heading, _, line = jax_mma("bench 3 40 128 --formats sparse_int4").splitlines()
    assert "wall time" in heading
    assert re.match(r"sparse_int4 +mma +[\d.]+", line)
    assert "must be positive" in jax_mma("bench 0 8 32", status=2)
