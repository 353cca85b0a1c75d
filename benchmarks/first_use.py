"""Multiplies as a new user would. This is the one stage in which kernels prove themselves first."""

import sys
from contextlib import nullcontext

import jax_mma
from jax_mma.bench import FORMATS
from tests.emulator import emulate


def main() -> None:
    with emulate("sm_90", prove=True) if "--emulate" in sys.argv else nullcontext():
        for name in ("dense_bf16", "sparse_bf16"):
            chosen = FORMATS[name]
            operands = chosen.random_tokens(16, 512), chosen.random_weight(256, 512)
            result = jax_mma.matmul(*operands, backend="mma", **chosen.options)
            jax_mma.testing.assert_matmul_close(result, *operands, **chosen.options)
            print(f"{name} passed its proof and matches float64", flush=True)


if __name__ == "__main__":
    main()
