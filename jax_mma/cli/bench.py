"""`jax-mma bench`: times a product beside `jnp.matmul`."""

import argparse
from typing import Any

import jax.numpy as jnp

from jax_mma.bench import DEFAULT_FORMATS, FORMATS, compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("m", type=int, help="tokens: the rows of x in x[m, k] @ w[k, n]")
    parser.add_argument("n", type=int, help="the weight's output size")
    parser.add_argument("k", type=int, help="the contracted size")
    add_formats_argument(parser)


def add_formats_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=FORMATS,
        default=DEFAULT_FORMATS,
        metavar="FORMAT",
        help=f"from {', '.join(FORMATS)} (default: {' '.join(DEFAULT_FORMATS)})",
    )


def run(arguments: argparse.Namespace) -> None:
    m, n, k = arguments.m, arguments.n, arguments.k
    comparisons = compare(m, n, k, *arguments.formats)
    clock = "kernel time" if comparisons[0].device_time else "wall time, dispatch included"
    device: Any = jnp.zeros(()).device
    print(f"x[{m}, {k}] @ w[{k}, {n}] on {device.device_kind}: median {clock}")
    print(f"{'format':22}{'backend':9}{'ours, us':>12}{'jnp.matmul, us':>16}{'speedup':>9}")
    for each in comparisons:
        print(
            f"{each.format:22}{each.backend:9}{each.ours_us:12.1f}{each.jnp_us:16.1f}"
            f"{each.speedup:9.2f}"
        )
