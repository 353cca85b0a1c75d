"""The typed values that `load` and `load_index` make."""

from dataclasses import dataclass, fields
from typing import Any, NoReturn, Self

import jax
import numpy as np

from jax_mma.fragment.operand import Operand, Role, index_of, operand_of
from jax_mma.isa.instruction import Instruction


@dataclass(frozen=True, eq=False, repr=False)
class _Registers:
    """A pytree whose one leaf is `values`. Further fields are static."""

    values: jax.Array
    instruction: Instruction

    def __post_init__(self) -> None:
        if not isinstance(self.instruction, Instruction):
            raise TypeError(
                f"{self.instruction!r} is not an Instruction. fragment.instruction finds one."
            )
        self.check()

    def check(self) -> None:
        """Refuses values that do not fill the registers, as after a tree-wide cast or slice."""
        shape, dtype = self._values_type()
        if (self.values.shape, self.values.dtype) != (shape, dtype):
            raise ValueError(
                f"{self!r} needs {dtype}{list(shape)} in register order, but has "
                f"{self.values.dtype}{list(self.values.shape)}. Make it with fragment.load or "
                "fragment.load_index, and change it only with fragment.map."
            )

    def _values_type(self) -> tuple[tuple[int, ...], np.dtype[Any]]:
        raise NotImplementedError

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        values, *static = (getattr(self, each.name) for each in fields(self))
        return [values], tuple(static)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: list[Any]) -> Self:
        # This skips the check, since JAX also builds trees of placeholders and of stacked leaves.
        registers = object.__new__(cls)
        for each, value in zip(fields(cls), (*leaves, *static), strict=True):
            object.__setattr__(registers, each.name, value)
        return registers


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class Fragment(_Registers):
    """One operand of one instruction, as a warp holds it.

    `values` is [lane, value], and a lane's values fill its registers from the low bits up. Where
    the catalog has no lane map, it is one row in the order of shared memory.
    """

    role: Role

    @property
    def operand(self) -> Operand:
        return operand_of(self.instruction, self.role)

    @property
    def shape(self) -> tuple[int, ...]:
        """[rows, columns], or [blocks, rows, columns]. A sparse A counts only its kept values."""
        return self.operand.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.operand.dtype

    def _values_type(self) -> tuple[tuple[int, ...], np.dtype[Any]]:
        layout = self.operand.layout
        return (layout.threads, layout.values), self.operand.carrier

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A Fragment is in register order. fragment.store gives its matrix.")

    def __repr__(self) -> str:
        return f"Fragment({self.role}: {self.dtype}{list(self.shape)} of {self.instruction.name})"


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class SparseIndex(_Registers):
    """The index operand of a sparse instruction. `values` has each lane's register, as uint32."""

    sets: int  # how many of the register's index sets were loaded

    def _values_type(self) -> tuple[tuple[int, ...], np.dtype[Any]]:
        require_index_sets(self.instruction, self.sets)
        return (index_of(self.instruction).layout.threads,), np.dtype(np.uint32)

    def __repr__(self) -> str:
        return f"SparseIndex(sets={self.sets} of {self.instruction.name})"


def require_index_sets(instruction: Instruction, sets: int) -> None:
    if not instruction.sparse:
        raise ValueError(
            f"{instruction.name} is dense and takes no index. Use a sparse instruction."
        )
    if sets not in range(1, instruction.index_sets + 1):
        raise ValueError(
            f"The index of {instruction.name} cannot hold {sets} sets. "
            f"Use from 1 to {instruction.index_sets}."
        )


def require_fragment(value: object, name: str) -> None:
    if not isinstance(value, Fragment):
        raise TypeError(
            f"{name} must be a Fragment, but is of type {type(value).__name__}. Make one with "
            "fragment.load."
        )
    value.check()
