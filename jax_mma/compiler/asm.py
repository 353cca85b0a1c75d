"""Writes inline PTX statements, whose operands C++ cannot expand from a pack."""

from itertools import count


class Asm:
    """Numbers an asm statement's operands. Outputs must be bound before inputs."""

    def __init__(self) -> None:
        self._numbers = count()
        self._outputs: list[str] = []
        self._inputs: list[str] = []

    def bind(self, constraint: str, value: str) -> str:
        bindings = self._outputs if constraint[0] in "+=" else self._inputs
        bindings.append(f'"{constraint}"({value})')
        return f"%{next(self._numbers)}"

    def vector(self, constraint: str, pattern: str, length: int) -> str:
        """`pattern` has a {} for the element's number."""
        elements = [self.bind(constraint, pattern.format(i)) for i in range(length)]
        return "{" + ", ".join(elements) + "}"

    def statement(self, mnemonic: str, operands: list[str], *, touches_memory: bool = False) -> str:
        clobber = ' : "memory"' if touches_memory else ""
        bindings = f"{', '.join(self._outputs)} : {', '.join(self._inputs)}{clobber}"
        return f'asm volatile("{mnemonic} {", ".join(operands)};" : {bindings});'
