"""The tuning table: its file, its merging, and what an entry can and cannot decide."""

import json
import pickle
from dataclasses import replace
from unittest.mock import patch

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import jax_mma
from benchmarks import fit
from jax_mma import Tuning
from jax_mma.plan import sm90
from jax_mma.runtime.table import XLA, Entry, Timing
from tests.support.paths import ROOT

H100 = "NVIDIA H100 80GB HBM3"
W = jax.eval_shape(
    lambda w: jax_mma.quantize(jax_mma.prune(w), "int4", group_size=128),
    jax.ShapeDtypeStruct((4096, 4096), "float32"),
)
OPTIONS = {"bias": jax.ShapeDtypeStruct((4096,), "float32"), "activation": jax.nn.relu}


def tokens(count=16):
    return jax.ShapeDtypeStruct((count, 4096), "bfloat16")


def explain(count=16, **options):
    return jax_mma.explain(tokens(count), W, target="sm_90", **OPTIONS, **options)


def entry(count=16, place=5, kind=H100):
    """One that chooses the config at that place of the model's ranking."""
    ranking = explain(count).ranking
    default, chosen = (tuple(ranking[i].choices.items()) for i in (0, place))
    timings = Timing(XLA, 90.0), Timing(default, 12.5), Timing(chosen, 10.0)
    return Entry(kind, "sm_90", 132, ranking[0].problem.swapped(), chosen, default, timings)


def test_a_saved_table_comes_back_equal(tmp_path):
    table = Tuning([entry(16), entry(64)])
    table.save(tmp_path / "table.json")
    assert list(Tuning.load(tmp_path / "table.json")) == list(table)
    assert Tuning.load(tmp_path / "table.json") == Tuning([entry(64), entry(16)]) != Tuning()
    assert pickle.loads(pickle.dumps(table)) == table
    assert [each.name for each in tmp_path.iterdir()] == ["table.json"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_of_version_1_opens_however_an_editor_saved_it(tmp_path, encoding):
    text = (ROOT / "tests" / "data" / "tuning_1.json").read_text()
    (tmp_path / "table.json").write_text(text, encoding, newline="\r\n")
    with Tuning.load(tmp_path / "table.json"):
        assert explain().source == "table"


def test_merging_keeps_both_and_prefers_the_later(tmp_path):
    first, second = Tuning([entry(16), entry(64)]), Tuning([entry(16, 7), entry(kind="H200")])
    assert list(first | second) == [entry(16, 7), entry(64), entry(kind="H200")]
    first.save(tmp_path / "1")
    second.save(tmp_path / "2")
    assert Tuning.load(tmp_path / "1", tmp_path / "2") == first | second


def test_an_entry_serves_only_its_problem_and_its_kind_of_device():
    def lowered(kind):
        mesh = AbstractMesh((), (), abstract_device=AbstractDevice(kind, None, "gpu"))
        product = jax.jit(lambda x, w, bias: jax_mma.matmul(x, w, **OPTIONS | {"bias": bias}))
        with jax.sharding.use_abstract_mesh(mesh):
            traced = product.trace(tokens(), W, OPTIONS["bias"])
            return traced.lower(lowering_platforms=("cuda",)).as_text()

    fastest = entry()
    with Tuning([fastest._replace(chosen=XLA)]):
        assert (explain(16).source, explain(17).source) == ("table", "model")
        assert "@jax_mma_launch" not in lowered(H100)
        assert "@jax_mma_launch" in lowered("NVIDIA H100 PCIe")
        # A caller who insists on a kernel gets the fastest one that was timed.
        assert explain(backend="mma").config.choices == dict(fastest.chosen)


@pytest.mark.parametrize("change", [{"tile_n": 24}, {"split_k": 99}, {"family": "sm100"}, {"x": 1}])
def test_an_entry_that_names_no_legal_config_is_ignored_with_a_warning(change):
    default, stale = explain().config, entry()
    stale = stale._replace(chosen=tuple((dict(stale.chosen) | change).items()))
    with Tuning([stale]), pytest.warns(RuntimeWarning, match="no longer fits.*Tune again"):
        explanation = explain()
    assert (explanation.source, explanation.config) == ("model", default)


def edited(edit):
    def damage(text):
        content = json.loads(text)
        edit(content)
        return json.dumps(content)

    return damage


DAMAGE = {
    "Expecting value": lambda text: "",
    r"line 2 column \d+": lambda text: text[:200],
    "its version is None": lambda text: "[]",
    "its version is 2": edited(lambda table: table.update(version=2)),
    "entries cannot be null": edited(lambda table: table.pop("entries")),
    r"entries\[0].chosen is missing": edited(lambda table: table["entries"][0].pop("chosen")),
    r"entries\[0].colour is unknown": edited(lambda table: table["entries"][0].update(colour=1)),
    r'problem.a.type cannot be "bf17"': lambda text: text.replace("bfloat16", "bf17"),
    "microseconds cannot be NaN": lambda text: text.replace("12.5", "NaN"),
    r'microseconds cannot be "fast"': lambda text: text.replace("12.5", '"fast"'),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_raises_and_names_the_cause(tmp_path, cause):
    (tmp_path / "table.json").write_text(DAMAGE[cause](Tuning([entry()]).to_json()))
    with pytest.raises(ValueError, match=f"table.json is no usable tuning table: .*{cause}"):
        Tuning.load(tmp_path / "table.json")


def test_fitting_recovers_the_constants_behind_a_tables_times():
    entries = []
    with patch.multiple(sm90, _MEMORY_RATE=9, _INT4_CONVERSION_CYCLES=50):
        for count in (1, 64, 512, 4096):
            timings = [
                Timing(tuple(config.choices.items()), replace(config).cycles / 1700 + 2)
                for config in explain(count).ranking[:24:3]
            ]
            entries.append(entry(count)._replace(timings=tuple(timings)))
    [((kind, family), samples)] = fit.samples_by_device(Tuning(entries)).items()
    constants, before, after = fit.fit(family, samples)
    assert (kind, family) == (H100, sm90)
    assert after < 0.01 and before > 0.05
    assert constants["_INT4_CONVERSION_CYCLES"] > 1.2 * sm90._INT4_CONVERSION_CYCLES
