"""Every row of the catalog gives an exact product, pinned by its name."""

import jax
import jax.numpy as jnp
import pytest

import jax_mma
from tests.support.backends import running_on
from tests.support.oracle import assert_exact, f64, masked, small_integers


def first_and_other_targets(row):
    """The default run takes one target of a row, and one pairing of 8-bit and narrower types."""
    usual = row.a_type == row.b_type and row.a_type.short_name not in (
        "e5m2",
        "e5m2fnuz",
        "u8",
        "e3m2",
    )
    for index, target in enumerate(reversed(row.targets)):
        quick = index == 0 and usual and (row.family != "wgmma" or row.n == 32)
        yield pytest.param(
            row, target, id=f"{row.name}-{target}", marks=() if quick else pytest.mark.sweep
        )


ROWS = [each for row in jax_mma.isa.instructions() for each in first_and_other_targets(row)]


@pytest.mark.parametrize("place", ["emulator", "gpu"])
@pytest.mark.parametrize(("row", "target"), ROWS)
def test_row(random, row, target, place):
    # Sums stay below 256, which even a bf16 accumulator holds exactly.
    x = small_integers(random, (72, 320), row.b_type.stored.name)
    x[random.random(x.shape) < 0.92] = 0
    w = small_integers(random, (320, 160), row.a_type.stored.name)
    w = masked(random, w) if row.sparse else w
    with running_on(place, target), jax.enable_x64(row.c_type.bits == 64):
        given = jax_mma.compress(w) if row.sparse else w
        options = {"instruction": row.name, "bias": jnp.arange(160) % 3}
        if row.short_sums:
            options["precision"] = jax.lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM
        assert jax_mma.explain(x, given, **options).instruction == row.name
        result = jax_mma.matmul(x, given, **options)
    assert_exact(result, f64(x) @ f64(w) + f64(options["bias"]))
