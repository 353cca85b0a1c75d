"""Finding a checkpoint's files."""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from jax_mma.checkpoint.container import TensorFile, read_header, tensor_error

Value = TypeVar("Value")

_INDEX_SUFFIX = ".safetensors.index.json"


def open_checkpoint(path: Path, open_files: ExitStack) -> list[TensorFile]:
    """`path` is a safetensors file, an index of shards, or a folder with either."""

    def open_file(path: Path) -> TensorFile:
        return read_header(open_files.enter_context(path.open("rb")))

    if path.is_dir():
        path = _entry_point(path)
    if not path.name.endswith(_INDEX_SUFFIX):
        return [open_file(path)]

    shards: dict[str, TensorFile] = {}
    for name, shard in _weight_map(path).items():
        if shard not in shards:
            if not (path.parent / shard).is_file():
                raise FileNotFoundError(
                    f"{path}: tensor {name!r} lies in the shard {shard}, which is missing. "
                    "Fetch it."
                )
            shards[shard] = open_file(path.parent / shard)
        if name not in shards[shard].tensors:
            raise tensor_error(
                shards[shard].path,
                name,
                f"is missing, although {path.name} puts it here. Fetch both files again.",
            )
    return list(shards.values())


def merged(path: Path, parts: Iterable[Mapping[str, Value]]) -> dict[str, Value]:
    whole: dict[str, Value] = {}
    for part in parts:
        if twice := whole.keys() & part.keys():
            raise tensor_error(path, min(twice), "lies in two shards. Fetch the checkpoint again.")
        whole |= part
    return whole


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # given bytes, it handles a BOM and UTF-16
    except ValueError as error:
        raise ValueError(
            f"{path} is not valid JSON ({error}). Repair or fetch it again."
        ) from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def _entry_point(folder: Path) -> Path:
    for pattern in ("model.safetensors", f"*{_INDEX_SUFFIX}", "*.safetensors"):
        # Archives from macOS add a hidden "._" twin of every file.
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if any(path.match("*-[0-9]*-of-[0-9]*.safetensors") for path in found):
            raise FileNotFoundError(
                f"{folder} holds the shard {found[0].name}, but its index, *{_INDEX_SUFFIX}, is "
                "missing. Fetch it."
            )
        if len(found) > 1:
            raise ValueError(
                f"{folder} holds several checkpoints: {', '.join(path.name for path in found)}. "
                "Pass the path of one."
            )
        if found:
            return found[0]
    raise FileNotFoundError(
        f"{folder} holds no .safetensors file. A pickle (.pt, .bin) is never opened, so convert "
        "one to safetensors first."
    )


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no 'weight_map' from tensors to shards. Fetch it again.")
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise tensor_error(
                index, name, f"has the illegal shard {shard!r}. Name a file beside the index."
            )
    return weight_map
