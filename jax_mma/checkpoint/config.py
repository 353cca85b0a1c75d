"""A checkpoint's quantization config, gathered from every place where writers put it."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self, TypeVar

Value = TypeVar("Value")
Section = tuple[Path, Mapping[str, Any]]

UNSUPPORTED = "is unsupported. Export the model in a format that docs/file-format.md lists."

_SECTION_KEYS = ("quantization_config", "compression_config")
_SIDE_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
# Older writers leave `quant_method` out, and are known by a key that only they use.
_METHODS_BY_KEY = {
    "quant_algo": "modelopt",
    "w_bit": "awq",
    "desc_act": "gptq",
    "checkpoint_format": "gptq",
    "config_groups": "compressed-tensors",
    "sparsity_config": "compressed-tensors",
    "format": "compressed-tensors",
}


class ConfigError(ValueError):
    pass


@dataclass(frozen=True)
class Config:
    """Sections that all describe the same weights. Where several give a key, they must agree."""

    sections: tuple[Section, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.sections)

    @property
    def method(self) -> str:
        for key, method in {"quant_method": None, **_METHODS_BY_KEY}.items():
            if any(key in section for _, section in self.sections):
                return method or self.require(str, "quant_method")
        raise self.error(f"the config names no 'quant_method', so its format {UNSUPPORTED}")

    def all(self, kind: type[Value], *keys: str) -> list[Value]:
        """What the sections give under any of `keys`, which are synonyms. Null gives nothing."""
        return [value for _, _, value in self._found(kind, keys)]

    def get(self, kind: type[Value], *keys: str) -> Value | None:
        """The one value of `keys`. A string comes in lower case."""
        found = self._found(kind, keys)
        values: list[Any] = [each.lower() if kind is str else each for _, _, each in found]
        for (path, key, value), folded in zip(found, values, strict=True):
            if folded != values[0]:
                first_path, first_key, first = found[0]
                raise ConfigError(
                    f"{path}: {key}={value!r} contradicts {first_key}={first!r} in "
                    f"{first_path.name}. Correct the one that is wrong."
                )
        return values[0] if values else None

    def require(self, kind: type[Value], *keys: str) -> Value:
        value = self.get(kind, *keys)
        if value is None:
            raise self.error(f"the config lacks {keys[0]!r}. Fetch it again.")
        return value

    def choice(self, readable: Collection[str], *keys: str) -> str | None:
        """A format's name, which is refused unless it is `readable`."""
        value = self.get(str, *keys)
        if value is not None and value not in readable:
            raise self.unsupported(value)
        return value

    def refuse(self, *keys: str) -> None:
        """Refuses the features that these keys turn on."""
        for key in keys:
            if any(section.get(key) for _, section in self.sections):
                raise self.unsupported(key)

    def block_shape(self, key: str) -> tuple[int, int] | None:
        match self.get(list, key):
            case None:
                return None
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self.error(f"{key!r} must be two positive sizes. Fetch it again.")

    def group_size(self, k: int, *synonyms: str, default: int | None = None) -> int:
        """The size of a scale group in a layer with `k` inputs. A config's -1 means all of them."""
        if default and self.get(int, "group_size") is None:
            return default
        size = self.require(int, "group_size", *synonyms)
        if size < 1 and size != -1:
            raise self.error(f"'group_size' must be positive or -1, not {size}. Fetch it again.")
        return max(k, 1) if size == -1 else size

    def child(self, key: str) -> Self:
        """The object under `key`."""
        return type(self)(tuple((path, each) for path, _, each in self._found(dict, (key,))))

    def children(self, key: str) -> dict[str, Self]:
        """The objects in the object under `key`, in their order."""
        parent = self.child(key)
        return {name: parent.child(name) for _, each in parent.sections for name in each}

    def overridden_by(self, other: Self) -> Self:
        keys = {key for _, section in other.sections for key in section}
        kept = [(path, {k: each[k] for k in each.keys() - keys}) for path, each in self.sections]
        return type(self)((*other.sections, *kept))

    def strings(self, *keys: str) -> list[str]:
        strings = [each for values in self.all(list, *keys) for each in values]
        if not all(isinstance(each, str) for each in strings):
            raise self.error(f"{keys[0]!r} must be a list of strings. Fetch it again.")
        return strings

    def matches(self, pattern: str, name: str) -> bool:
        """Whether a regular expression from this config matches the start of `name`."""
        try:
            return re.match(pattern, name) is not None
        except re.error as error:
            raise self.error(f"the pattern {pattern!r} is invalid ({error}). Repair it.") from error

    def lists(self, layer: str, *keys: str) -> bool:
        """Whether `keys` list the layer or a module around it, by name or with wildcards."""
        return any(fnmatchcase(f"{layer}.", f"{pattern}.*") for pattern in self.strings(*keys))

    def unsupported(self, format_name: str) -> ConfigError:
        return self.error(f"the format {format_name!r} {UNSUPPORTED}")

    def error(self, message: str) -> ConfigError:
        paths = dict.fromkeys(str(path) for path, _ in self.sections)
        return ConfigError(f"{' and '.join(paths) or 'config.json'}: {message}")

    def _found(self, kind: type[Any], keys: tuple[str, ...]) -> list[tuple[Path, str, Any]]:
        found = [
            (path, key, section[key])
            for path, section in self.sections
            for key in keys
            if section.get(key) is not None
        ]
        for path, key, value in found:
            if kind is not object and type(value) is not kind:
                raise ConfigError(
                    f"{path}: {key}={value!r} is not of type {kind.__name__}. Fetch it again."
                )
        return found


def read_config(folder: Path) -> Config:
    # A link to a file that a cache has not fetched yet is an error, and not an absent config.
    paths = [folder / name for name in ("config.json", *_SIDE_FILES)]
    sections: list[Section] = []
    for path in filter(os.path.lexists, paths):
        content = read_json_object(path)
        if path.name in _SIDE_FILES:
            content = {_SECTION_KEYS[0]: content.get("quantization", content)}
        sections += _sections_in(path, content)
    return Config(tuple(sections))


def _sections_in(path: Path, content: Mapping[str, Any]) -> Iterator[Section]:
    """A model of several parts keeps the section in a part's config, such as `text_config`."""
    for key in _SECTION_KEYS:
        for section in Config(((path, content),)).all(dict, key):
            if section:
                yield path, section
    for value in content.values():
        if isinstance(value, dict):
            yield from _sections_in(path, value)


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
