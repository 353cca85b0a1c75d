"""Reads an asm statement, and binds its operands."""

import re
from dataclasses import dataclass

from tests.emulator.instruction.form import BITS, InstructionError

_STRING = r'"(?:[^"\\]|\\.)*"'
STATEMENT = re.compile(
    rf"\basm\s*(?:volatile\s*)?\(\s*(?P<template>(?:{_STRING}\s*)+)"
    rf'(?P<bindings>(?:{_STRING}|[^;"])*)\)\s*;'
)


@dataclass(frozen=True)
class Registers:
    """A vector operand: C++ expressions, one for each register."""

    expressions: list[str]
    word: str  # the unsigned type of a register's size

    def read_into(self, array: str) -> str:
        words = ", ".join(f"__builtin_bit_cast({self.word}, {each})" for each in self.expressions)
        return f"{self.word} {array}[] = {{{words}}};"

    def declare(self, array: str) -> str:
        return f"{self.word} {array}[{len(self.expressions)}];"

    def write_from(self, array: str) -> str:
        return "".join(
            f"{each} = __builtin_bit_cast(decltype(+({each})), {array}[{index}]);"
            for index, each in enumerate(self.expressions)
        )


class Operands:
    """An instruction's operands, to be taken in order as C++ expressions."""

    def __init__(self, ptx: str, bindings: list[tuple[str, str]]):
        self._tokens = re.findall(r"\{[^}]*\}|[^,\s][^,]*", ptx)
        self._bindings = bindings

    def next_is_vector(self) -> bool:
        return bool(self._tokens) and self._tokens[0].startswith("{")

    def scalar(self, role: str, *constraints: str) -> str:
        return self._expression(self._take(role), role, constraints)

    def shared_address(self, role: str) -> str:
        token = self._take(role)
        if not re.fullmatch(r"\[.*\]", token):
            raise InstructionError(f"{role} must be in brackets")
        return self._expression(token[1:-1].strip(), role, ("r",))

    def vector(self, role: str, length: int, *constraints: str) -> list[str]:
        if self._tokens and not self.next_is_vector():
            raise InstructionError(f"{role} must be in braces")
        tokens = self._take(role).strip("{}").split(",")
        if len(tokens) != length:
            raise InstructionError(f"{role} needs {length} registers, not {len(tokens)}")
        return [self._expression(token.strip(), role, constraints) for token in tokens]

    def registers(self, role: str, dtype: str, elements: int, written: bool = False) -> Registers:
        """The vector in which a lane holds `elements` of a type."""
        kinds = {"f64": "d", "f32": "fr"}.get(dtype, "r")
        constraints = [use + kind for kind in kinds for use in ("=" if written else "", "+")]
        bits = max(BITS[dtype], 32)
        expressions = self.vector(role, elements * BITS[dtype] // bits, *constraints)
        return Registers(expressions, f"::jax_mma::uint{bits}_t")

    def finish(self) -> None:
        if self._tokens:
            raise InstructionError(f"operand {self._tokens[0]} is one too many")

    def _take(self, role: str) -> str:
        if not self._tokens:
            raise InstructionError(f"the operands end before {role}")
        return self._tokens.pop(0).strip()

    def _expression(self, token: str, role: str, constraints: tuple[str, ...]) -> str:
        if "n" in constraints and re.fullmatch(r"-?\d+|0x[\da-fA-F]+", token):
            return token
        if re.fullmatch(r"%\d+", token) and int(token[1:]) < len(self._bindings):
            constraint, expression = self._bindings[int(token[1:])]
            if constraint in constraints:
                return expression
        raise InstructionError(f'{role} must be bound with "{constraints[0]}", and {token} is not')


@dataclass(frozen=True)
class Statement:
    ptx: str
    mnemonic: str
    operands: Operands

    @classmethod
    def parse(cls, match: re.Match[str]) -> "Statement":
        pieces = re.findall(_STRING, match["template"])
        ptx = re.sub(r"\\[nt]", " ", "".join(piece[1:-1] for piece in pieces)).strip()
        parts = re.fullmatch(r"([\w.:]+)\s*([^;]*);", ptx)
        if not parts:
            raise InstructionError(f"{ptx!r} is not one instruction that ends in a semicolon")
        return cls(ptx, parts[1], Operands(parts[2], _bindings(match["bindings"])))


def _bindings(text: str) -> list[tuple[str, str]]:
    """Each constraint with its expression, outputs first, as `%0`, `%1` and so on number them."""
    bindings = []
    for opening in re.finditer(r'"([^"]+)"\s*\(', text):
        end, depth = opening.end(), 1
        while depth:
            depth += {"(": 1, ")": -1}.get(text[end], 0)
            end += 1
        bindings.append((opening[1], text[opening.end() : end - 1].strip()))
    return bindings
