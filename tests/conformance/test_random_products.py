"""Shapes, types, layouts and epilogues in combinations that nobody chose."""

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jax_mma
from jax_mma.isa.target import TARGETS
from tests.emulator import emulate
from tests.support.operands import NARROW, WIDE
from tests.support.oracle import dtype_named, normal
from tests.support.sampling import examples


@st.composite
def calls(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    random = np.random.default_rng(draw(st.integers(0, 9)))
    tokens, columns = draw(st.integers(1, 140)), draw(st.integers(1, 140))
    group = pick(None, None, 32, 128)
    depth = (group or 4) * draw(st.integers(1, 4 if group else 80))
    weight_batch, token_batch = pick((), (), (2,)), pick((), (2,), (3, 1))
    weight_on_left, weight_axis, token_axis = (
        pick(False, False, True),
        pick(-2, -1),
        pick(-1, -1, -2),
    )

    def matrix(batch, extent, axis):
        return normal(
            random, (*batch, *((depth, extent) if axis == -2 else (extent, depth))), "float32"
        )

    w = matrix(weight_batch, columns, weight_axis)
    w = jax_mma.prune(w, weight_axis) if pick(True, False) else w
    weight_type = pick(*WIDE, *(each for each in NARROW if each != "uint8"))
    if weight_type in WIDE:
        w = w.astype(dtype_named(weight_type))
    else:
        w = jax_mma.quantize(w, weight_type, weight_axis, group_size=group)
    x = matrix(token_batch, tokens, token_axis)
    token_type = pick("bfloat16", "float16", "float32", "int8", "float8_e4m3fn")
    x = (
        x.astype(dtype_named(token_type))
        if token_type in WIDE
        else jax_mma.quantize(x, token_type, token_axis)
    )

    (a, a_axis), (b, b_axis) = [(x, token_axis), (w, weight_axis)][:: -1 if weight_on_left else 1]
    shape = (columns, tokens) if weight_on_left else (tokens, columns)
    options = {
        "transpose_a": a_axis == -2,
        "transpose_b": b_axis == -1,
        "bias": pick(None, normal(random, shape[1])),
        "c": pick(None, normal(random, shape, "float32")),
        "alpha": pick(1.0, -0.3),
        "activation": pick(None, jax.nn.gelu, jax.nn.relu),
        "precision": pick(None, "highest"),
        "preferred_element_type": pick(None, "float32", "float16", "int8", "float8_e5m2"),
    }
    return a, b, options


def check(call, target):
    a, b, options = call
    with emulate(target, cores=6):
        assume(jax_mma.explain(a, b, **options).backend == "mma")
        result = jax_mma.matmul(a, b, **options)
    jax_mma.testing.assert_matmul_close(result, a, b, **options)


@examples(6, 16)
def test_a_few(count):
    targets = st.sampled_from(["sm_90", "sm_80", "gfx950"])
    settings(max_examples=count)(given(calls(), targets)(check))()


@pytest.mark.sweep
@settings(max_examples=300)
@given(calls(), st.sampled_from(["sm_90"] * 6 + [name for name in TARGETS if name != "cpu"]))
def test_many(call, target):
    check(call, target)
