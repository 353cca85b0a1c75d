"""`jax-mma tune`: times the candidates of a script's products, or of one shape, into a table."""

import argparse
import runpy
import sys
from functools import partial
from pathlib import Path

from jax_mma import bench
from jax_mma.api import matmul
from jax_mma.cli.bench import add_formats_argument
from jax_mma.tuning import Recorder, Tuning, tune, tune_recorded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-o FILE] (SCRIPT [-- ARGUMENT ...] | M N K [--formats FORMAT ...])"
    parser.add_argument(
        "what",
        nargs="+",
        metavar="SCRIPT or M N K",
        help="a Python script, which is run once to find its products, or the sizes of "
        "x[m, k] @ w[k, n]",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("tuning.json"),
        metavar="FILE",
        help="the table to write or add to (default: %(default)s)",
    )
    add_formats_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    output, what = arguments.output.expanduser(), arguments.what
    # A file that is damaged, or cannot be written, should fail before the long work and not after.
    earlier = Tuning.load(output) if output.exists() else Tuning()
    if not output.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {output}. Create the folder {output.parent}.")
    if Path(what[0]).is_file():
        table = _tune_script(what)
    elif len(what) == 3 and all(map(str.isdecimal, what)):
        table = _tune_shape(*map(int, what), formats=arguments.formats)
    else:
        raise ValueError(
            f"{' '.join(what)!r} is neither a script nor three sizes. Give one of those."
        )
    print(table)
    (earlier | table).save(output)
    print(f"To use it, set JAX_MMA_TUNING={output}")


def _tune_shape(m: int, n: int, k: int, *, formats: list[str]) -> Tuning:
    bench.check_sizes(m, n, k, formats)
    products = [partial(matmul, **bench.FORMATS[name].options) for name in formats]
    operands = [bench.FORMATS[name].shapes(m, n, k) for name in formats]
    return tune(
        lambda operands: [product(*own) for product, own in zip(products, operands, strict=True)],
        operands,
    )


def _tune_script(argv: list[str]) -> Tuning:
    before = sys.argv, sys.path
    sys.argv, sys.path = argv, [str(Path(argv[0]).resolve().parent), *sys.path]
    try:
        with Recorder() as recorder:
            runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        sys.argv, sys.path = before
    return tune_recorded(recorder)
