"""One-hot probes. When one fails, its message says which element of the weight went where."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_mma
from tests.support.backends import pinned_tile
from tests.support.oracle import INDEX_PAIRS, dtype_named, f64

ROWS, DEPTH = 128, 256

# Weight and token types: from shared memory, in 16 and 8 bits, and through registers.
PATHS = [("bfloat16", "bfloat16"), ("int8", "int8"), ("int8", "bfloat16"), ("int4", "bfloat16")]


def read_back(backend, weight, token_type, **options):
    """The weight as the kernel sees it, as [depth, row]."""
    identity = np.eye(DEPTH, dtype=np.float32).astype(dtype_named(token_type))
    with pinned_tile(ROWS, 64):
        return f64(backend.matmul(identity, weight, preferred_element_type=jnp.float32, **options))


def assert_in_place(read, kept):
    """Spells out each element's position in base 4, one product for each digit."""
    positions = np.arange(DEPTH * ROWS).reshape(DEPTH, ROWS)
    digits = [read(kept * (positions // 4**place % 4 + 1)) for place in range(8)]
    present = digits[0] != 0
    source = sum((digit - 1) * 4**place for place, digit in enumerate(digits))
    wrong = np.argwhere((present != kept) | (present & (source != positions)))
    report = [
        f"(k {k}, row {row}) holds "
        + (
            "(k {:.0f}, row {:.0f})".format(*divmod(source[k, row], ROWS))
            if present[k, row]
            else "0"
        )
        for k, row in wrong[:24]
    ]
    assert not report, f"{len(wrong)} elements are misplaced: " + "; ".join(report)


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize(("weight_type", "token_type"), PATHS)
def test_dense_weights(kernel_backend, weight_type, token_type, transpose_b):
    def read(values):
        weight = jnp.asarray(values.T if transpose_b else values).astype(weight_type)
        return read_back(kernel_backend, weight, token_type, transpose_b=transpose_b)

    assert_in_place(read, np.ones((DEPTH, ROWS), bool))


@pytest.mark.parametrize(("weight_type", "token_type"), PATHS)
def test_every_index_pair_in_every_place(kernel_backend, random, weight_type, token_type):
    def read(values):
        weight = jax_mma.compress(np.float32(values)).astype(weight_type)
        return read_back(kernel_backend, weight, token_type)

    patterns = np.array([np.isin(range(4), pair) for pair in INDEX_PAIRS])
    first_choice = random.integers(0, 6, (DEPTH // 4, ROWS))
    for turn in range(6):
        kept = patterns[(first_choice + turn) % 6].transpose(0, 2, 1).reshape(DEPTH, ROWS)
        if turn == 0:
            assert_in_place(read, kept)
        np.testing.assert_array_equal(read(kept), kept)

    one_or_none = random.integers(0, 5, (DEPTH // 4, 1, ROWS)) == np.arange(4)[:, None]
    np.testing.assert_array_equal(
        read(one_or_none.reshape(DEPTH, ROWS)), one_or_none.reshape(DEPTH, ROWS)
    )
