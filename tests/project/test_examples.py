"""Runs the examples, and the code in the documentation."""

import re
import runpy

import jax
import numpy as np
import pytest

import jax_mma
from jax_mma.support import support_table
from tests.support.oracle import f64, normal
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def run(capsys):
    def run(name):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(printed):
    return [line.rpartition(": ")[2] for line in printed.splitlines()]


def test_quickstart(run):
    printed = run("quickstart.py")
    assert "takes 56% of the dense bytes" in printed
    assert "instruction: wgmma.sp." in printed


def test_tensor_parallel_mlp(run):
    if jax.default_backend() != "cpu":
        pytest.skip("it expects the eight host devices")
    devices, all_reduces, difference = figures(run("tensor_parallel_mlp.py"))
    assert (devices, all_reduces) == ("8", "1")
    assert float(difference) <= 2.0**-5  # one unit of bf16 for results below 8


def test_mixture_of_experts(tmp_path, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "mixture_of_experts.py"))
    example["write_random_checkpoint"](tmp_path)
    example["main"]([str(tmp_path)])
    *counts, difference = figures(capsys.readouterr().out)
    assert counts == ["8", "4.25", str(min(jax.device_count(), 4))]
    assert float(difference) < 1e-5

    # Every expert multiplies every token here, with gate and up as the file interleaves them.
    file = {name.rpartition("mlp.")[2]: each for name, each in jax_mma.load(tmp_path).items()}
    x = normal(np.random.default_rng(1), (5, 192))
    both = f64(x) @ f64(file["experts.gate_up_proj"].todense()).mT
    both += f64(file["experts.gate_up_proj_bias"])[:, None]
    gate, up = np.minimum(both[..., ::2], 7), np.clip(both[..., 1::2], -7, 7)
    outputs = (
        gate / (1 + np.exp(-1.702 * gate)) * (up + 1) @ f64(file["experts.down_proj"].todense()).mT
    )
    outputs += f64(file["experts.down_proj_bias"])[:, None]
    logits = f64(x) @ f64(file["router.weight"]).T + f64(file["router.bias"])
    shares = np.exp(logits) * (logits >= np.sort(logits)[:, -4:-3])
    expected = np.einsum("te,etm->tm", shares / shares.sum(1, keepdims=True), outputs)
    result = jax.jit(example["layer"])(x, *example["load_layer"](tmp_path))
    np.testing.assert_allclose(result, expected, atol=2**-7 * abs(expected).max())


def test_fine_tuning_lowers_the_loss_and_keeps_the_pattern(run):
    before, after, same_pattern = figures(run("fine_tune.py"))
    assert float(after) < float(before) / 10
    assert same_pattern == "True"


@pytest.mark.share
def test_flax_layer(run):
    lines = run("flax_layer.py").splitlines()
    totals = [line.split()[1:] for line in lines if line.startswith("total")]
    # Six float32 matrices take 17 bits for each element as 2:4, and 4.25 in int4.
    dense, *compressed = (f"{6 * 128**2 * bits / 8:,.0f}" for bits in (32, 17, 4.25))
    assert totals == [[dense, each] for each in compressed]
    pruned, rounded = map(float, figures("\n".join(each for each in lines if "changes" in each)))
    assert 0 < rounded < pruned < 0.4


def page_case(page):
    marks = [pytest.mark.share] if page.name == "performance.md" else []  # It times large products.
    return pytest.param(page, id=str(page.relative_to(ROOT)), marks=marks)


@pytest.mark.parametrize("page", [page_case(page) for page in PAGES])
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)), {})
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "targets",
    [
        ["sm_90"],
        *(
            pytest.param(each, marks=pytest.mark.sweep)
            for each in (
                ["sm_70", "sm_75"],
                ["sm_80", "sm_89"],
                ["sm_100", "sm_120"],
                ["gfx908", "gfx90a"],
                ["gfx942", "gfx950"],
                ["gfx1201"],
            )
        ),
    ],
    ids="-".join,
)
def test_the_support_table_is_what_the_planner_says(targets):
    assert support_table(targets) in (ROOT / "docs" / "support.md").read_text(encoding="utf-8")
