"""The `jax-mma` command. A subcommand is a module with `run`, and perhaps `add_arguments`."""

import argparse
import os
import sys
from collections.abc import Sequence

from jax_mma.cli import bench, check, info, layout, tune

_COMMANDS = {
    "info": (info, "show the device, the toolchain, and what is supported on what evidence"),
    "check": (check, "prove every kernel on this device, and write a report for a bug"),
    "bench": (bench, "time a product beside jnp.matmul"),
    "tune": (tune, "time the candidates of products on this device, and write a table"),
    "layout": (layout, "show which lane and register hold each element of an instruction"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if a check failed, and 2 if the command could not run."""
    parser = argparse.ArgumentParser(
        prog="jax-mma", description="Dense, 2:4-sparse and quantized matrix products for JAX."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    try:
        status = arguments.run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except (ValueError, RuntimeError, OSError) as error:
        print(f"jax-mma {arguments.command}: {error}", file=sys.stderr)
        return 2
    return status
