"""Saving and loading weights as safetensors. docs/file-format.md describes the files.

`folder` resolves a path to tensors and a config. `native` and `foreign` group the tensors into
entries, which the readers in `formats` turn into arrays and matrices with NumPy leaves. `placement`
alone touches a device.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

from jax_mma.checkpoint import native
from jax_mma.checkpoint.container import write_file
from jax_mma.checkpoint.folder import entries_of
from jax_mma.checkpoint.placement import ShardingFor, read_and_place


def save(path: str | PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Writes arrays and sparse or quantized matrices to one safetensors file, bit for bit.

    The keys of nested dicts are joined with dots. The file appears whole or not at all: if saving
    fails, an existing one stays as it was.
    """
    write_file(Path(path).expanduser(), *native.encode(tensors))


def load(
    path: str | PathLike[str],
    *,
    names: Callable[[str], object] | None = None,
    shardings: ShardingFor | None = None,
) -> dict[str, Any]:
    """Reads a safetensors file, an index of shards or a checkpoint folder, sorted by name.

    Besides what `save` wrote, it opens plain, 2:4 and quantized checkpoints of other tools. Each
    compressed layer `P` of those comes as `P.weight`, [out, in], so multiply by its `.T`. A plain
    array that JAX cannot hold, such as int64 without x64, comes as NumPy's.

    `names(name)` says whether a result is wanted; the others are not read. `shardings(name, shape)`
    gives a NamedSharding over a result's logical axes, or None for the default device.
    """
    for keyword, function, example in (
        ("names", names, "lambda name: name in wanted"),
        ("shardings", shardings, "lambda name, shape: sharding"),
    ):
        if function is not None and not callable(function):
            raise TypeError(
                f"{keyword} must be a function, not a {type(function).__name__}. Pass one such as "
                f"`{example}`."
            )
    with ExitStack() as open_files:
        entries = entries_of(Path(path).expanduser(), open_files)
        wanted = {name: entries[name] for name in sorted(entries) if names is None or names(name)}
        return read_and_place(wanted, shardings)
