"""The quantized formats of other tools: each gives its writer's weight, or is refused."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import jax_mma
from jax_mma import Quantized
from jax_mma.checkpoint import packing
from tests.support import checkpoints
from tests.support.checkpoints import E4M3, WRITERS, Sample, write_tensors
from tests.support.oracle import assert_exact, dtype_named, f64, small_integers
from tests.support.reference_data import QUANTIZED_CHECKPOINTS, reference_path


def assert_loads(sample, folder):
    [(name, weight)] = jax_mma.load(sample.write(folder)).items()
    assert name == sample.name
    assert_exact(weight.todense(), sample.weight, "float32")
    return weight


@pytest.mark.parametrize("writer", WRITERS)
def test_a_layer_has_its_writers_meaning_and_size(tmp_path, random, monkeypatch, writer):
    monkeypatch.setattr(packing, "_SLAB_BYTES", 300)
    sample = WRITERS[writer](random)
    weight = assert_loads(sample, tmp_path)
    # A sparse matrix fills its last block, and a row of 4-bit zero points its last byte.
    size = sum(tensor.nbytes for tensor in sample.tensors.values())
    if getattr(getattr(weight, "stored_zero_point", None), "padding", 0):
        size += len(weight.scale) // 2
    assert "bitmask" in writer or weight.nbytes <= size

    x = small_integers(random, (3, weight.shape[-1]), "float32")
    assert_exact(x @ weight.mT, f64(x) @ sample.weight.mT)

    jax_mma.save(tmp_path / "model.safetensors", {sample.name: weight})  # beside the old config
    assert_exact(jax_mma.load(tmp_path)[sample.name].todense(), sample.weight)


@pytest.mark.parametrize(
    ("writer", "dtype", "extras"),
    [
        ("gptq symmetric", "int4", []),
        ("gptq 8 bits by channel", "int8", []),
        ("awq symmetric", "int4", []),
        ("gptq", "uint4", ["zero_point"]),
        ("ct packed symmetric act-order", "int4", ["permutation"]),
    ],
)
def test_a_layer_has_no_part_that_changes_nothing(tmp_path, random, writer, dtype, extras):
    weight = jax_mma.load(WRITERS[writer](random).write(tmp_path))["p.weight"]
    assert weight.dtype == dtype_named(dtype)
    assert [x for x in ("zero_point", "permutation") if getattr(weight, x) is not None] == extras


@pytest.mark.parametrize("examples", [12, pytest.param(400, marks=pytest.mark.sweep)])
def test_layers_of_any_size_have_their_meaning(tmp_path, random, examples):
    sizes, bits = st.integers(1, 80), st.sampled_from([4, 8])
    affine = {"shape": st.tuples(sizes, sizes), "group": sizes, "symmetric": st.booleans()}
    general = {"bits": bits, "reorder": st.booleans(), **affine}
    whole_words = st.tuples(sizes.map(lambda words: 8 * words), sizes)

    @settings(max_examples=examples)
    @given(
        st.builds(checkpoints.gptq, st.just(random), version=st.integers(1, 2), **general)
        | st.builds(checkpoints.ct_int, st.just(random), packed=st.booleans(), **general)
        | st.builds(checkpoints.awq, st.just(random), **affine | {"shape": whole_words})
        | st.builds(checkpoints.ct_fp8, st.just(random), affine["shape"], affine["shape"])
        | st.builds(checkpoints.block_fp8, st.just(random), affine["shape"], affine["shape"])
    )
    def check(sample):
        assert_loads(sample, tmp_path)

    check()


@pytest.mark.parametrize("folder", QUANTIZED_CHECKPOINTS)
def test_the_makers_files_give_the_makers_weights(folder):
    path = reference_path("checkpoints", "quantized", folder)
    loaded, expected = jax_mma.load(path), load_file(path / "expected" / "dense.safetensors")
    assert {name for name in loaded if not name.endswith("_scale")} == expected.keys()
    assert sum(isinstance(tensor, Quantized) for tensor in loaded.values()) >= 2
    for name, array in expected.items():
        if isinstance(loaded[name], Quantized):
            np.testing.assert_allclose(
                array, f64(loaded[name].todense()), QUANTIZED_CHECKPOINTS[folder]
            )
        else:
            np.testing.assert_array_equal(f64(loaded[name]), array)


def assert_mixture_loads(folder, samples, config):
    tensors = {k: v for name, each in samples.items() for k, v in each.renamed(name).items()}
    loaded = jax_mma.load(Sample(tensors, config, None).write(folder))
    assert list(loaded) == sorted(f"{name}.weight" for name in samples)
    for name, sample in samples.items():
        assert_exact(loaded[f"{name}.weight"].todense(), sample.weight)


def test_compressed_tensors_groups_go_by_name_then_pattern_then_class(tmp_path, random):
    # Groups of 20, 24 and 32 would all fit the same shapes.
    samples = {f"mlp.{g}": checkpoints.ct_int(random, (8, 40), group=g) for g in (20, 24)}
    samples |= {"other": checkpoints.ct_int(random, (8, 40), group=32)}
    samples |= {"table": WRITERS["ct nvfp4"](random)}
    targets = {"other": "Linear", "table": "Embedding", "mlp.20": "re:mlp", "mlp.24": "mlp.24"}
    groups = {
        name: samples[name].config["config_groups"]["group_0"] | {"targets": [target]}
        for name, target in targets.items()
    }
    config = samples["other"].config | {"format": "mixed-precision", "config_groups": groups}
    assert_mixture_loads(tmp_path, samples, config)
    groups["mlp.20"]["targets"] = ["Embedding"]
    with pytest.raises(ValueError, match=r"'mlp.20.weight_packed'.*several of its groups fit"):
        assert_mixture_loads(tmp_path, samples, config)


def test_gptq_takes_the_first_dynamic_rule_that_matches(tmp_path, random):
    samples = {"a": checkpoints.gptq(random), "b.1": checkpoints.gptq(random, bits=8, group=32)}
    rules = {r"+:b\.\d": {"bits": 8, "group_size": 32}, "-:b": {}, "1": {"bits": 2}}
    assert_mixture_loads(tmp_path, samples, samples["a"].config | {"dynamic": rules})


def test_modelopt_mixes_formats(tmp_path, random):
    samples = {"a": checkpoints.modelopt_fp8(random), "experts.3.up": checkpoints.nvfp4(random)}
    layers = {"a": {"quant_algo": "FP8"}, "experts": {"quant_algo": "NVFP4", "group_size": 16}}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert_mixture_loads(tmp_path, samples, config)


def test_older_gptq_and_awq_files_keep_their_config_in_a_file_of_its_own(tmp_path, random):
    gptq, awq = checkpoints.gptq(random, symmetric=True), checkpoints.awq(random)
    for sample, file, config in [
        (gptq.with_tensors(g_idx=None), "quantize_config.json", {"bits": 4, "desc_act": False}),
        (awq, "quant_config.json", {"w_bit": 4, "version": "GEMM"}),
    ]:
        size = {"group_size" if sample is not awq else "q_group_size": 16}
        (tmp_path / file).write_text(json.dumps(config | size))
        assert_loads(sample._replace(config=None), tmp_path)
        (tmp_path / file).unlink()


def test_two_configs_complete_each_other_and_must_agree(tmp_path, random):
    sample = checkpoints.gptq(random, version=2)
    (tmp_path / "quantize_config.json").write_text('{"format": "gptq_v2"}')
    assert_loads(sample.with_config(checkpoint_format=None), tmp_path)
    with pytest.raises(ValueError, match=r"quantize_config.json: .* contradicts .* in config.json"):
        assert_loads(sample.with_config(checkpoint_format="gptq"), tmp_path)


def test_any_writers_gptq_zero_points_are_read_where_the_conventions_agree(tmp_path):
    """Stored less one, the zero points are 1 to 7 and then 0, in the field that ends the word."""
    tensors = {
        "p.qweight": np.zeros((1, 8), np.int32),
        "p.qzeros": np.uint32([[0xF6543210]]).view(np.int32),
        "p.scales": np.ones((1, 8), np.float16),
    }
    weight = -np.tile([[1], [2], [3], [4], [5], [6], [7], [0]], 8)
    config = {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": False}
    assert_loads(Sample(tensors, config, weight), tmp_path)


def test_bytes_are_exponents_where_the_config_says_so(tmp_path, random):
    mx = WRITERS["ct mxfp8"](random)
    group = mx.config["config_groups"]["group_0"] | {"format": None}
    assert_loads(mx.with_config(format="float-quantized", config_groups={"0": group}), tmp_path)
    fp8 = WRITERS["block fp8 with exponents"](random)
    fp8 = fp8.with_tensors(scale=fp8.tensors["p.scale"].view(np.uint8))
    assert_loads(fp8.with_config(scale_fmt="ue8m0"), tmp_path)
    with pytest.raises(ValueError, match=r"'p.scale' is uint8"):
        assert_loads(fp8, tmp_path)


def test_unused_parts_of_compressed_tensors_change_nothing(tmp_path, random):
    packed = checkpoints.ct_int(random, symmetric=True)
    unused = {"weight_g_idx": np.full(64, -1, "i4"), "weight_zero_point": np.zeros((12, 4), "i1")}
    assert assert_loads(packed.with_tensors(**unused), tmp_path).is_plain
    fp8 = checkpoints.ct_fp8(random).with_tensors(weight_zero_point=np.zeros((2, 2), E4M3))
    assert_loads(fp8, tmp_path)


def test_what_describes_activations_comes_as_stored(tmp_path, random):
    sample = checkpoints.awq(random)
    others = ["act.scales", "p.bias", "p.input_scale", "p.k_scale"]
    sample.tensors.update(dict.fromkeys(others, np.float16([2])))
    loaded = jax_mma.load(sample.write(tmp_path))
    assert list(loaded) == [*others, "p.weight"]
    assert all(isinstance(loaded[name], jax.Array) for name in others)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_layer_without_one_of_its_tensors_or_its_config_is_never_misread(
    tmp_path, random, writer
):
    sample = WRITERS[writer](random)
    for name in sample.tensors:
        if name == "p.g_idx" and not sample.config["desc_act"]:
            assert_loads(sample.with_tensors(g_idx=None), tmp_path)
            continue
        sample._replace(tensors=sample.tensors | {name: None}).write(tmp_path)
        if name == "p.weight" and "p.scale" in sample.tensors:
            continue  # a lone `scale` is an ordinary parameter
        with pytest.raises(ValueError, match="missing"):
            jax_mma.load(tmp_path)

    if writer.startswith("gpt-oss") or "bitmask" in writer:  # their tensors say all
        assert_loads(sample._replace(config=None), tmp_path)
    else:
        with pytest.raises(ValueError, match=r"model.safetensors: tensor 'p\..*no config says"):
            assert_loads(sample._replace(config=None), tmp_path)


def config(**keys):
    return lambda sample: sample.with_config(**keys)


def scheme(**keys):
    return lambda sample: sample.with_scheme(**keys)


def tensors(**parts):
    return lambda sample: sample.with_tensors(**parts)


def cast(part, dtype):
    def change(sample):
        return sample.with_tensors(**{part: sample.tensors[f"p.{part}"].astype(dtype_named(dtype))})

    return change


ONE = np.float32([1])


@pytest.mark.parametrize(
    ("writer", "change", "message"),
    [
        ("gptq", config(bits=8), "qzeros|qweight"),
        ("gptq", config(bits=3), "'GPTQ with 3 bits' is unsupported"),
        ("gptq", config(bits="4"), "bits='4' is not of type int"),
        ("gptq", config(bits=None), "lacks 'bits'"),
        ("gptq", config(group_size=32), r"scales' is float16 of shape \(4, 16\)"),
        ("gptq", config(group_size=20), "g_idx' does not put 20 columns in each group"),
        ("gptq", config(group_size=0), "must be positive or -1"),
        ("gptq", config(sym=True), "qzeros' holds asymmetric zero points"),
        ("gptq", config(meta=None), "zero points of 0.*'gptq_v2'"),
        ("gptq", config(meta={"quantizer": "gptqmodel:0.8.1"}), "zero points of 0"),
        ("gptq", config(dynamic={"-:p": {}}), "lists the layer as not quantized"),
        ("gptq", config(dynamic={"(": {}}), r"pattern '\(' is invalid"),
        ("gptq", config(quant_method="awq", checkpoint_format=None), "has no place in AWQ"),
        ("gptq symmetric", config(checkpoint_format="gptq_v2"), "asymmetric zero points"),
        ("gptq act-order", config(desc_act=False), "g_idx reorders the columns"),
        ("awq", config(quant_method="gptq"), "scales' is float16 of shape"),
        ("awq", config(zero_point=False), "asymmetric zero points"),
        ("awq", config(bits=8), "'AWQ with 8 bits' is unsupported"),
        ("awq", config(modules_to_not_convert=["p"]), "lists the layer as not quantized"),
        ("ct packed", scheme(num_bits=8), "weight_packed' is int32 of shape"),
        ("ct packed", scheme(num_bits=2), "'pack-quantized with 2 bits' is unsupported"),
        ("ct packed", scheme(symmetric=True), "asymmetric zero points"),
        ("ct packed", scheme(type="float"), "'type' is not that of int32 codes"),
        ("ct packed", scheme(strategy="channel"), r"weight_scale' has shape \(12, 3\)"),
        ("ct packed", config(ignore=["re:.*p$"]), "lists the layer as not quantized"),
        ("ct packed", config(config_groups={"0": {"targets": ["q"]}}), "no group targets 'p'"),
        ("ct packed", config(config_groups={"0": {"targets": ["p"]}}), "quantizes no weights"),
        ("ct packed", tensors(weight=ONE), "weight' has no place in pack-quantized"),
        ("ct packed", tensors(weight_zero_point=np.full((12, 3), 8, "i1")), "fit in 4 bits"),
        ("ct packed symmetric act-order", scheme(actorder="weight"), "g_idx reorders"),
        ("ct packed symmetric act-order", tensors(weight_g_idx=np.int32([])), "g_idx' is int32"),
        ("ct packed", tensors(weight_zero_point=np.int8([])), r"zero_point' has shape \(0,\)"),
        ("block fp8 with exponents", cast("weight", "float32"), "weight' is float32"),
        ("ct int8", cast("weight", "uint8"), "weight' is uint8"),
        ("ct int8", cast("weight_scale", "uint8"), "weight_scale' is uint8"),
        ("ct int8", cast("weight", "bfloat16"), "the weight or codes"),
        ("ct fp8 by block", scheme(block_structure=None), "lacks 'block_structure'"),
        ("ct fp8 by block", scheme(block_structure=[4, 16]), r"needs \(3, 2\)"),
        ("ct fp8 by block", tensors(weight_zero_point=ONE), "zero_point' is not zero"),
        ("ct fp8 by block", tensors(weight_global_scale=ONE), "global_scale' has no place"),
        ("ct fp8 by block", tensors(weight_scale_2=ONE), "scale_2' has no place"),
        ("ct nvfp4", cast("weight_scale", "uint8"), "weight_scale' is uint8"),
        ("ct nvfp4", tensors(weight_global_scale=0 * ONE), "too small to divide by"),
        ("ct nvfp4", tensors(weight_global_scale=np.inf * ONE), "is inf, which is no scale"),
        ("ct mxfp4", cast("weight_scale", "bfloat16"), "weight_scale' is bfloat16"),
        ("block fp8", config(weight_block_size=None), r"scale_inv' has shape \(2, 2\)"),
        ("block fp8", config(weight_block_size=[8]), "must be two positive sizes"),
        ("block fp8", config(ignored_layers=["p*"]), "lists the layer as not quantized"),
        ("block fp8", cast("weight", "bfloat16"), "weight' is bfloat16"),
        ("block fp8", tensors(weight_scale=ONE), "weight_scale' has no place in fp8"),
        ("block fp8", config(quant_method="compressed-tensors"), "scale_inv' has no place"),
        ("modelopt nvfp4", config(quant_algo="FP8"), "scale_2' has no place"),
        ("modelopt nvfp4", config(group_size=32), r"needs \(6, 2\)"),
        ("modelopt nvfp4", config(quant_algo="MIXED_PRECISION"), "does not list 'p'"),
        ("modelopt fp8", tensors(pre_quant_scale=ONE), "'ModelOpt AWQ or SmoothQuant'"),
        ("modelopt fp8", config(quant_method="mxfp4"), "has no such layers"),
        ("gpt-oss original", cast("scales", "float32"), "scales' is float32"),
        ("gpt-oss original", tensors(scales=np.ones((2, 6, 1), "u1")), "blocks' is uint8 of shape"),
    ],
)
def test_a_contradiction_is_named_with_its_file_and_tensor(
    tmp_path, random, writer, change, message
):
    with pytest.raises(ValueError, match=rf"model\.safetensors: tensor 'p\..*({message})"):
        jax_mma.load(change(WRITERS[writer](random)).write(tmp_path))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "int16"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_algo": "NVFP4_AWQ"}, "nvfp4_awq"),
        ({"format": "mxfp6-pack-quantized"}, "mxfp6-pack-quantized"),
        ({"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ({"config_groups": {"group_0": {"format": "marlin-24"}}}, "marlin-24"),
        ({"format": "dense", "transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_an_unsupported_format_is_refused_by_name(tmp_path, settings, name):
    with pytest.raises(ValueError, match=rf"config\.json: the format '{name}' is unsupported"):
        jax_mma.load(Sample({"x": ONE}, settings, None).write(tmp_path))


@pytest.mark.parametrize(
    ("codes", "dtype", "companion"),
    [
        ("p.weight", "uint8", "p.weight.absmax"),  # bitsandbytes
        ("p.weight", "int8", "p.SCB"),
        ("p.weight", "uint32", "p.scales"),  # MLX
        ("p.weight", "float8_e4m3fn", "p.scale_weight"),  # ComfyUI
        ("experts.up", "float8_e4m3fn", "experts.up_scale_inv"),
        ("experts.up", "uint8", "experts.up_weight_scale"),
    ],
)
def test_the_codes_of_an_unknown_format_are_refused(tmp_path, codes, dtype, companion):
    arrays = {codes: np.ones((2, 8), dtype_named(dtype)), companion: ONE}
    write_tensors(tmp_path / "model.safetensors", arrays)
    with pytest.raises(ValueError, match=r"model\.safetensors: tensor .*(unsupported|no config)"):
        jax_mma.load(tmp_path)


def test_a_quantized_checkpoint_may_hold_tables_but_no_unknown_codes(tmp_path, random):
    sample = checkpoints.ct_int(random)
    sample.tensors.update(mask=np.ones((1, 1, 4, 4), "u1"), positions=np.ones((1, 4), "i4"))
    assert list(jax_mma.load(sample.write(tmp_path))) == ["mask", "p.weight", "positions"]
    sample.tensors["experts.up_packed"] = np.ones((2, 4, 4), "i4")
    with pytest.raises(ValueError, match=r"'experts.up_packed' holds int32 codes"):
        jax_mma.load(sample.write(tmp_path))
