"""What the launcher needs to start a kernel, in terms that hold for any kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_mma.plan.problem import round_up


class Pointer(NamedTuple):
    buffer: str | None  # None for a null pointer


class TensorMap(NamedTuple):
    """A contiguous tensor of matrices, of lines, of columns, and the box that one copy moves."""

    buffer: str | None  # None for a map that the kernel does not use
    element_bytes: int = 0
    columns: int = 0
    lines: int = 0
    matrices: int = 0
    box_columns: int = 0
    box_lines: int = 0
    swizzle_bytes: int = 0


# A member of a kernel's Parameters. An int is a uint32_t, a dict a struct, and a list an array.
Parameter = int | Pointer | TensorMap | dict[str, "Parameter"] | list["Parameter"]

_SIZES = {int: 4, Pointer: 8, TensorMap: 128}
_ALIGNMENTS = {int: 4, Pointer: 8, TensorMap: 64}


class Field(NamedTuple):
    path: str  # as C++ spells it, such as terms[0].data
    offset: int
    value: int | Pointer | TensorMap


@dataclass(frozen=True)
class Launch:
    ctas: int
    threads: int
    cluster_ctas: int
    smem_bytes: int
    parameters: dict[str, Parameter]
    # Whether fewer clusters would do the same work, so that the launcher may start fewer.
    has_persistent_clusters: bool = False

    def layout(self) -> tuple[list[Field], int]:
        """Where a C compiler puts each of the parameters, and their whole size."""
        fields: list[Field] = []

        def place(path: str, parameter: Parameter, free: int) -> int:
            """Takes and returns the first free offset."""
            alignment = _alignment(parameter)
            free = round_up(free, alignment)
            if not isinstance(parameter, dict | list):
                fields.append(Field(path.removeprefix("."), free, parameter))
                return free + _SIZES[type(parameter)]
            for designator, member in _members(parameter):
                free = place(path + designator, member, free)
            return round_up(free, alignment)

        return fields, place("", self.parameters, 0)


def _members(aggregate: dict[str, Parameter] | list[Parameter]) -> Iterator[tuple[str, Parameter]]:
    if isinstance(aggregate, dict):
        return ((f".{name}", member) for name, member in aggregate.items())
    return ((f"[{index}]", member) for index, member in enumerate(aggregate))


def _alignment(parameter: Parameter) -> int:
    members: Any = parameter.values() if isinstance(parameter, dict) else parameter
    return _ALIGNMENTS.get(type(parameter)) or max(map(_alignment, members))
