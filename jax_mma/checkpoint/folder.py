"""Resolving a file, an index or a folder to one checkpoint, so that all three agree."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path

from jax_mma.checkpoint import foreign, native
from jax_mma.checkpoint.config import Config, read_config, read_json_object
from jax_mma.checkpoint.container import Entry, StoredTensor, TensorFile, read_header, tensor_error

_INDEX_SUFFIX = ".safetensors.index.json"
_SHARD_PATTERN = "*-[0-9]*-of-[0-9]*.safetensors"


def entries_of(path: Path, open_files: ExitStack) -> dict[str, Entry]:
    """What `path` holds. One shard gives the layers whose values lie in it, each of them whole.

    Links are not followed to find the config: in Hugging Face's cache they lead out of the folder.
    """
    path = _entry_point(path) if path.is_dir() else path

    @cache
    def open_shard(shard: str) -> TensorFile:
        return read_header(open_files.enter_context((path.parent / shard).open("rb")))

    def find(name: str) -> StoredTensor:
        file = open_shard(_present_shard(index or path, name, weight_map[name]))
        if name not in file.tensors:
            raise tensor_error(
                file.path, name, "is missing, although the index puts it here. Fetch both again."
            )
        return file.tensors[name]

    is_index = path.name.endswith(_INDEX_SUFFIX)
    stands_alone = not is_index and _stands_alone(open_shard(path.name))
    index = path if is_index else None if stands_alone else _index_listing(path)
    config = Config() if stands_alone else read_config(path.parent)
    # Only the index says what belongs to the checkpoint. A shard may also hold stale tensors.
    weight_map = (
        _weight_map(index) if index else dict.fromkeys(open_shard(path.name).tensors, path.name)
    )
    held = {name: shard for name, shard in weight_map.items() if is_index or shard == path.name}
    a_tensor_by_shard = {shard: name for name, shard in held.items()} or {path.name: ""}
    files = [open_shard(_present_shard(path, n, shard)) for shard, n in a_tensor_by_shard.items()]

    entries: dict[str, Entry] = {}
    for file in filter(native.wrote, files):
        for name, (entry, parts) in native.described(file).items():
            if file.path.name in (held.get(name), held.get(entry.values.name)):
                entries[name] = entry
                for each in (name, *parts):
                    weight_map.pop(each, None)
    plain = [name for name in held if name in weight_map]

    if not config and all(map(native.wrote, files)):
        # Whatever their names, these are the arrays that `save` was given.
        return entries | {name: Entry(find(name), find(name).read) for name in plain}
    is_partial = not index and path.match(_SHARD_PATTERN)
    for name, entry in foreign.Checkpoint(weight_map, find, config, is_partial).entries(plain):
        if name in entries:
            raise entry.values.error(f"and {name!r} both hold the same weight. Remove one.")
        entries[name] = entry
    return entries


def _stands_alone(file: TensorFile) -> bool:
    """Whether `save` wrote a file that has nothing to do with the others in its folder."""
    return (
        native.wrote(file)
        and not file.path.name.startswith("model")
        and not any(map(foreign.may_be_quantized, file.tensors.values()))
    )


def _entry_point(folder: Path) -> Path:
    for pattern in ("model.safetensors", f"*{_INDEX_SUFFIX}", "*.safetensors"):
        found = _visible(folder, pattern)
        if any(path.match(_SHARD_PATTERN) for path in found):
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
            return _index_listing(found[0]) or found[0]
    raise FileNotFoundError(
        f"{folder} holds no .safetensors file. A pickle (.pt, .bin) is never opened, so convert "
        "one to safetensors first."
    )


def _visible(folder: Path, pattern: str) -> list[Path]:
    # Archives from macOS add a hidden "._" twin of every file.
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _index_listing(file: Path) -> Path | None:
    indices = _visible(file.parent, f"*{_INDEX_SUFFIX}")
    return next((index for index in indices if file.name in _weight_map(index).values()), None)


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


def _present_shard(index: Path, name: str, shard: str) -> str:
    if not (index.parent / shard).is_file():
        raise FileNotFoundError(
            f"{index}: tensor {name!r} lies in the shard {shard}, which is missing. Fetch it."
        )
    return shard
