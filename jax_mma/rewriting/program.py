"""A jaxpr as a list of steps, into which calls can be spliced and from which steps can be fused."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Literal

from jax_mma.compat import open_jaxpr

# A Literal, one of the jaxpr's variables, or a new name for a variable of a spliced call.
Atom = Any


@dataclass(eq=False)
class _Renamed:
    aval: Any


@dataclass(frozen=True, eq=False)
class Node:
    """One equation, or a `function` in its place, with the atoms that it reads and writes."""

    equation: Any
    inputs: Sequence[Atom]
    outputs: Sequence[Atom]
    function: Callable[..., Sequence[Any]] | None = None

    @property
    def name(self) -> str:
        return "" if self.function else self.equation.primitive.name

    @property
    def variables(self) -> list[Atom]:
        return [atom for atom in self.inputs if not isinstance(atom, Literal)]


class Program:
    """The nodes that are still to run, and the values that they or the results still need."""

    def __init__(self, jaxpr: Any, arguments: Sequence[Any]) -> None:
        equations, inputs, self._results, constants = open_jaxpr(jaxpr)
        self._values = dict(zip(inputs, (*constants, *arguments), strict=True))
        self.readers = Counter(atom for atom in self._results if not isinstance(atom, Literal))
        self._reversed: list[Node] = []
        self._push([Node(each, each.invars, each.outvars) for each in equations])

    def __iter__(self) -> Iterator[tuple[Node, list[Any]]]:
        """Takes each node out, with its arguments."""
        while self._reversed:
            node = self._reversed.pop()
            yield node, [self._read(atom) for atom in node.inputs]
            self.readers.subtract(node.variables)
            for variable in node.variables:
                if not self.readers[variable]:
                    self._values.pop(variable, None)  # Outside jit this frees the array.

    def upcoming(self) -> Iterator[Node]:
        return reversed(self._reversed)

    def write(self, node: Node, results: Sequence[Any]) -> None:
        self._values.update(zip(node.outputs, results, strict=True))

    def results(self) -> list[Any]:
        return [self._read(atom) for atom in self._results]

    def splice(self, call: Node, jaxpr: Any) -> None:
        """Puts the equations of the jaxpr that `call` calls in its place."""
        equations, inputs, results, constants = open_jaxpr(jaxpr)
        held = [_Renamed(variable.aval) for variable in inputs[: len(constants)]]
        self._values.update(zip(held, constants, strict=True))
        names = dict(zip(inputs, (*held, *call.inputs), strict=True))
        copies = []
        for result, output in zip(results, call.outputs, strict=True):
            if isinstance(result, Literal) or result in names:
                copies.append((result, output))
            else:
                names[result] = output

        def renamed(atoms: Sequence[Atom]) -> list[Atom]:
            return [
                atom if isinstance(atom, Literal) else names.setdefault(atom, _Renamed(atom.aval))
                for atom in atoms
            ]

        nodes = [Node(each, renamed(each.invars), renamed(each.outvars)) for each in equations]
        nodes += [Node(call.equation, renamed([old]), [new], _copy) for old, new in copies]
        self._push(nodes)

    def fuse(self, nodes: Sequence[Node], fused: Node) -> None:
        """`fused` takes the place of the last of these upcoming nodes, or comes next if none."""
        place = len(self._reversed)
        for node in nodes:
            place -= 1
            while self._reversed[place] is not node:
                place -= 1
            del self._reversed[place]
            self.readers.subtract(node.variables)
        self._reversed.insert(place, fused)
        self.readers.update(fused.variables)

    def _push(self, nodes: Sequence[Node]) -> None:
        """They run next. Those that nothing needs are left out, and so cannot expand a weight."""
        for node in reversed(nodes):
            if node.equation.effects or any(self.readers[output] for output in node.outputs):
                self._reversed.append(node)
                self.readers.update(node.variables)

    def _read(self, atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else self._values[atom]


def _copy(value: Any) -> list[Any]:
    return [value]
