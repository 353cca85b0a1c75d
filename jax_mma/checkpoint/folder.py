"""Resolving a file, an index or a folder to one checkpoint, so that all three agree."""

from contextlib import ExitStack
from pathlib import Path

from jax_mma.checkpoint import foreign, native
from jax_mma.checkpoint.config import Config, read_config, read_json_object
from jax_mma.checkpoint.container import Entry, StoredTensor, TensorFile, read_header, tensor_error

_INDEX_SUFFIX = ".safetensors.index.json"
_SHARD_PATTERN = "*-[0-9]*-of-[0-9]*.safetensors"


class _Shards:
    """The files of the checkpoint that `path` belongs to. Each is opened when first needed."""

    def __init__(self, path: Path, open_files: ExitStack) -> None:
        self._folder, self._open_files = path.parent, open_files
        self._files: dict[str, TensorFile] = {}
        self.index: Path | None = path
        self.stands_alone = False
        if not path.name.endswith(_INDEX_SUFFIX):
            self.stands_alone = _stands_alone(self.open(path.name))
            self.index = None if self.stands_alone else _index_listing(path)
        # Only the index says what belongs to the checkpoint. A shard may also hold stale tensors.
        if self.index:
            self.weight_map = _weight_map(self.index)
        else:
            self.weight_map = dict.fromkeys(self.open(path.name).tensors, path.name)

    def open(self, shard: str) -> TensorFile:
        if shard not in self._files:
            stream = self._open_files.enter_context((self._folder / shard).open("rb"))
            self._files[shard] = read_header(stream)
        return self._files[shard]

    def file_of(self, name: str) -> TensorFile:
        try:
            return self.open(self.weight_map[name])
        except (FileNotFoundError, IsADirectoryError) as error:
            raise FileNotFoundError(
                f"{self.index}: tensor {name!r} lies in the shard {self.weight_map[name]}, which "
                "is missing. Fetch it."
            ) from error

    def find(self, name: str) -> StoredTensor:
        file = self.file_of(name)
        if name not in file.tensors:
            raise tensor_error(
                file.path, name, "is missing, although the index puts it here. Fetch both again."
            )
        return file.tensors[name]


def entries_of(path: Path, open_files: ExitStack) -> dict[str, Entry]:
    """What `path` holds. One shard gives the layers whose values lie in it, each of them whole.

    Links are not followed to find the config: in Hugging Face's cache they lead out of the folder.
    """
    path = _entry_point(path) if path.is_dir() else path
    shards = _Shards(path, open_files)
    config = Config() if shards.stands_alone else read_config(path.parent)
    is_index = path == shards.index
    held = {name: each for name, each in shards.weight_map.items() if is_index or each == path.name}
    files = {shard: shards.file_of(name) for name, shard in held.items()}
    files = files or {path.name: shards.open(path.name)}  # an empty file has a manifest to check

    # First come the matrices that `save` stored in parts. An index may list either name.
    entries: dict[str, Entry] = {}
    others = set(shards.weight_map)
    for file in filter(native.wrote, files.values()):
        for name, (entry, parts) in native.described(file).items():
            if file.path.name in (held.get(name), held.get(entry.values.name)):
                entries[name] = entry
                others -= {name, *parts}
    tensors = [shards.find(name) for name in held if name in others]

    if not config and all(map(native.wrote, files.values())):
        # Whatever their names, these are the arrays that `save` was given.
        return entries | {tensor.name: Entry(tensor, tensor.read) for tensor in tensors}
    is_partial = not shards.index and path.match(_SHARD_PATTERN)
    for name, entry in foreign.Checkpoint(others, shards.find, config, is_partial).entries(tensors):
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
