"""The tuning table: which config was fastest for a problem on a kind of device, and its file."""

import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from enum import Enum
from functools import cache, cached_property
from inspect import Parameter, signature
from math import inf
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Self, Union, get_args, get_origin, get_type_hints

from jax_mma import settings
from jax_mma.isa.dtypes import BY_NAME, NumberType
from jax_mma.plan.problem import Problem
from jax_mma.plan.select import Pin

_VERSION = 1
XLA: Pin = (("family", "xla"),)


class Timing(NamedTuple):
    choices: Pin  # those of a config, or XLA
    microseconds: float


class Entry(NamedTuple):
    device_kind: str
    target: str
    sms: int
    problem: Problem
    chosen: Pin
    default: Pin  # what runs without a table
    timings: tuple[Timing, ...]  # of every candidate, so that a table can fit the cost model

    def microseconds(self, choices: Pin) -> float | None:
        own = (each.microseconds for each in self.timings if dict(each.choices) == dict(choices))
        return next(own, None)


class Tuning:
    """What `tune` measured. Products that are traced inside `with table:` follow its choices.

    `first | second` has the entries of both, and those of `second` where both have one.
    """

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries = {(each.problem, each.device_kind): each for each in entries}
        self._entered = threading.local()

    @classmethod
    def load(cls, *paths: str | os.PathLike[str]) -> Self:
        """Reads and merges the files that `save` wrote."""
        return cls(entry for path in paths for entry in _read(Path(path).expanduser()))

    def save(self, path: str | os.PathLike[str]) -> None:
        target = Path(path).expanduser().resolve()
        if not target.parent.is_dir():
            raise FileNotFoundError(f"Cannot save to {path}. Create the folder {target.parent}.")
        # A rename publishes it, so that no reader and no crash ever sees half a table.
        partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
        try:
            partial.write_text(self.to_json(), encoding="utf-8")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def to_json(self) -> str:
        lines = ",\n".join(map(_as_json, self))
        return f'{{"version": {_VERSION}, "entries": [\n{lines}\n]}}\n'

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        content = json.loads(text)
        version = content.get("version") if isinstance(content, dict) else None
        if version != _VERSION:
            raise ValueError(f"its version is {version!r}, and this jax_mma reads {_VERSION}")
        return cls(_decoded(content.get("entries"), tuple[Entry, ...], "entries"))

    def entry_for(self, problem: Problem, target: str, device_kind: str | None) -> Entry | None:
        """A target that is known only by its name gets the entry of its one tuned kind, if any."""
        if device_kind is not None:
            return self._entries.get((problem, device_kind))
        found = [each for each in self if (each.target, each.problem) == (target, problem)]
        return found[0] if len(found) == 1 else None

    def notice(self, spec: Any, device: Any, inputs: Any) -> None:
        """Every product that is lowered under this table passes here. `tune` overrides it."""

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def __or__(self, other: "Tuning") -> "Tuning":
        return Tuning([*self, *other]) if isinstance(other, Tuning) else NotImplemented

    def __enter__(self) -> Self:
        context: AbstractContextManager[None] = settings.tuning(self)
        context.__enter__()
        vars(self._entered).setdefault("contexts", []).append(context)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._entered.contexts.pop().__exit__(*exception)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tuning, (tuple(self),)

    # The table is part of jit's key by its hash, and of the persistent cache's by its repr.

    @cached_property
    def _digest(self) -> str:
        lines = (json.dumps(_encoded(entry, Entry), sort_keys=True) for entry in self)
        return hashlib.sha256("".join(sorted(lines)).encode()).hexdigest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tuning) and self._digest == other._digest

    def __repr__(self) -> str:
        return f"<Tuning of {len(self)} products, {self._digest}>"

    def __str__(self) -> str:
        if not self._entries:
            return "No product has a choice between a kernel of jax_mma and XLA."
        rows = [["product", "device", "choice", "us", "over XLA", "over default"]]
        for entry in self:
            own = entry.microseconds(entry.chosen)
            others = (entry.microseconds(each) for each in (XLA, entry.default))
            gains = [f"{other / own:.2f}x" if own and other else "-" for other in others]
            product, choice = describe_problem(entry.problem), describe_choices(entry.chosen)
            rows.append([product, entry.device_kind, choice, f"{own:.1f}" if own else "-", *gains])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@cache
def table_at(path: str) -> Tuning:
    """The table that JAX_MMA_TUNING names. It is read once, for the first product."""
    try:
        return Tuning.load(path)
    except (OSError, ValueError) as error:
        error.add_note("JAX_MMA_TUNING names this file. Correct it, or unset it.")
        raise


def describe_choices(choices: Pin) -> str:
    named = dict(choices)
    if not named.keys() >= {"tile_m", "tile_n", "tile_k", "cluster_m", "cluster_n", "split_k"}:
        return str(named.get("family"))
    return (
        "{family} tile {tile_m}x{tile_n}x{tile_k} cluster {cluster_m}x{cluster_n} split {split_k}"
    ).format(**named)


def describe_problem(problem: Problem) -> str:
    def operand(name: str) -> str:
        each = getattr(problem, name)
        groups = f" g{each.group_size}" if each.scales else ""
        shape = (each.mn, each.k) if name == "a" else (each.k, each.mn)
        kind = f"{'gated ' if each.is_paired else ''}{'2:4 ' if each.sparse else ''}"
        return f"{kind}{each.type.short_name}{groups}{list(shape)}"

    batch = f"{problem.batch_size} x " if problem.batch_size > 1 else ""
    batch = f"{problem.batch_size} groups of " if problem.ragged else batch
    epilogue = " + epilogue" if len(problem.epilogue) > 1 else ""
    return f"{batch}{operand('a')} @ {operand('b')}{epilogue}"


def _read(path: Path) -> Tuning:
    content = path.read_bytes()
    try:
        return Tuning.from_json(content)
    except ValueError as error:
        raise ValueError(
            f"{path} is no usable tuning table: {error}. Make it again with `jax_mma.tune`."
        ) from None


# An entry's JSON follows from the annotations of its classes. A field that has its default is left
# out, so a table stays valid when a class gains a field.


def _as_json(entry: Entry) -> str:
    return json.dumps(_encoded(entry, Entry))


def _encoded(value: Any, hint: Any) -> Any:
    if hint == Pin:
        return dict(value)
    if isinstance(value, NumberType | Enum):
        return value.name
    if type(value) is tuple:
        return [_encoded(each, None) for each in value]
    if isinstance(value, str | int | float | NoneType):
        return value
    return {
        name: _encoded(getattr(value, name), field_hint)
        for name, (field_hint, default) in _fields(value.__class__).items()
        if getattr(value, name) != default
    }


def _decoded(value: Any, hint: Any, where: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return None if value is None else _decoded(value, arguments[0], where)
    if hint == Pin:
        if isinstance(value, dict) and all(isinstance(each, str | int) for each in value.values()):
            return tuple(value.items())
    elif origin is tuple:
        if isinstance(value, list):
            return tuple(_decoded(x, arguments[0], f"{where}[{i}]") for i, x in enumerate(value))
    elif origin is Literal:
        if value in arguments:
            return value
    elif hint is NumberType or issubclass(hint, Enum):
        named = BY_NAME if hint is NumberType else hint.__members__
        if isinstance(value, str) and value in named:
            return named[value]
    elif hint is float:
        if type(value) in (int, float) and 0 <= value < inf:  # Every float is a time.
            return float(value)
    elif hint in (str, int, bool):
        if type(value) is hint:
            return value
    elif isinstance(value, dict):
        fields = _fields(hint)
        required = {name for name, (_, default) in fields.items() if default is Parameter.empty}
        if wrong := (value.keys() - fields.keys()) | (required - value.keys()):
            raise ValueError(
                f"{where}.{min(wrong)} is {'unknown' if min(wrong) in value else 'missing'}"
            )
        return hint(
            **{key: _decoded(x, fields[key][0], f"{where}.{key}") for key, x in value.items()}
        )
    raise ValueError(f"{where} cannot be {json.dumps(value)[:60]}")


@cache
def _fields(cls: type) -> dict[str, tuple[Any, Any]]:
    """The annotation and the default of each field of a dataclass or named tuple."""
    hints = get_type_hints(cls)
    return {name: (hints[name], each.default) for name, each in signature(cls).parameters.items()}
