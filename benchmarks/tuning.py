"""Tunes the benchmarks' products on this device, and saves the table after each one."""

import time
from contextlib import nullcontext
from functools import partial
from importlib import import_module

import jax_mma
from benchmarks.rows import tuning_rows
from benchmarks.run import argument_parser, chosen_rows, table_name
from jax_mma.bench import FORMATS


def main() -> None:
    parser = argument_parser("python -m benchmarks.tuning", __doc__)
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    table = jax_mma.Tuning()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with import_module("tests.emulator").emulate("sm_90") if arguments.emulate else nullcontext():
        for row in chosen_rows(parser, arguments, tuning_rows):
            if time.monotonic() > deadline:
                break
            chosen = FORMATS[row.case]
            product = partial(jax_mma.matmul, **chosen.options)
            table |= jax_mma.tune(product, *chosen.shapes(row.m, row.n, row.k), progress=False)
            table.save(arguments.folder / table_name(arguments.emulate))
    print(table)


if __name__ == "__main__":
    main()
