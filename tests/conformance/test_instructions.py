"""Every instruction of the catalog gives an exact product, pinned by its name."""

import jax
import jax.numpy as jnp
import pytest

import jax_mma
from tests.support.backends import running_on
from tests.support.oracle import assert_exact, f64, masked, small_integers


def cases():
    """CI takes the first instruction of each family, sparsity, type and number of blocks.

    Of those, the default run has the first of each family and sparsity.
    """
    seen = set()
    for each in jax_mma.isa.instructions():
        *others, newest = each.targets
        rare_type = each.a_type.short_name in ("e5m2", "e5m2fnuz", "u8", "e3m2")
        rare_shape = each.family == "wgmma" and each.n != 32
        marks = [pytest.mark.sweep]
        if each.a_type == each.b_type and not rare_type and not rare_shape:
            kind = each.family, each.sparse, each.a_type, each.blocks
            if kind not in seen:
                marks = [pytest.mark.share] if kind[:2] in seen else []
            seen |= {kind, kind[:2]}
        yield pytest.param(each, newest, id=f"{each.name}-{newest}", marks=marks)
        for target in others:
            yield pytest.param(each, target, id=f"{each.name}-{target}", marks=pytest.mark.sweep)


@pytest.mark.parametrize("place", ["emulator", "gpu"])
@pytest.mark.parametrize(("instruction", "target"), list(cases()))
def test_instruction(random, instruction, target, place):
    # Sums stay below 256, which even a bf16 accumulator holds exactly.
    x = small_integers(random, (72, 320), instruction.b_type.stored.name)
    x[random.random(x.shape) < 0.92] = 0
    w = small_integers(random, (320, 160), instruction.a_type.stored.name)
    w = masked(random, w) if instruction.sparse else w
    with running_on(place, target), jax.enable_x64(instruction.c_type.bits == 64):
        given = jax_mma.compress(w) if instruction.sparse else w
        options = {"instruction": instruction.name, "bias": jnp.arange(160) % 3}
        if instruction.short_sums:
            options["precision"] = jax.lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM
        assert jax_mma.explain(x, given, **options).instruction == instruction.name
        result = jax_mma.matmul(x, given, **options)
    assert_exact(result, f64(x) @ f64(w) + f64(options["bias"]))
