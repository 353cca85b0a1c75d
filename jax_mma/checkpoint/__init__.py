"""Saving and loading weights as safetensors. docs/file-format.md describes the files."""

from collections.abc import Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

from jax_mma.checkpoint import folder, foreign, native
from jax_mma.checkpoint.container import write_file


def save(path: str | PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Writes arrays and sparse or quantized matrices to one safetensors file, bit for bit.

    The file appears whole or not at all: if saving fails, an existing one stays as it was.
    """
    write_file(Path(path), *native.encode(tensors))


def load(path: str | PathLike[str]) -> dict[str, Any]:
    """Reads a safetensors file or a checkpoint folder onto the default device, sorted by name.

    Besides what `save` wrote, it opens plain and sharded checkpoints, compressed-tensors'
    `sparse-24-bitmask` and ModelOpt's masks. Sparse weights from those are [out, in], so multiply
    by their `.T`. A plain array that JAX cannot hold, such as int64 without x64, comes as NumPy's.
    """
    path = Path(path)
    has_scales = path.is_dir() and foreign.declares_scales(path / "config.json")
    with ExitStack() as open_files:
        files = folder.open_checkpoint(path, open_files)
        ours = [native.decode(file) for file in files if native.wrote(file)]
        theirs = folder.merged(path, (file.tensors for file in files if not native.wrote(file)))
        tensors = folder.merged(path, [*ours, foreign.decode(theirs, has_scales)])
    return dict(sorted(tensors.items()))
