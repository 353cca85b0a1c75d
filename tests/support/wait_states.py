"""Checks that AMD code waits long enough before it uses the result of a matrix instruction.

CDNA has no interlock for that. The compiler must put enough other instructions in between, or an
`s_nop n`, which counts as n + 1 of them. RDNA4 waits in hardware.
"""

import re
from typing import NamedTuple

from jax_mma.isa.dtypes import F32

# An instruction of P passes needs P and this many wait states, on the targets whose rule we know.
_BEYOND_THE_PASSES = {"gfx942": 3, "gfx950": 4}
_BEYOND_THE_PASSES_OF_F32 = 2
_CYCLES_IN_A_PASS = 4


class _Statement(NamedTuple):
    opcode: str
    operands: list[str]

    @property
    def is_matrix(self):
        return "mfma" in self.opcode

    @property
    def wait_states(self):
        return int(self.operands[0]) + 1 if self.opcode == "s_nop" else 1

    def __str__(self):
        return f"{self.opcode} {', '.join(self.operands)}"


def results_used_too_early(assembly, instruction, target):
    """Describes each such use, on any path through a kernel whose only MMA is `instruction`."""
    if target.name not in _BEYOND_THE_PASSES:
        return []
    is_f32 = instruction.a_type == F32
    beyond = _BEYOND_THE_PASSES_OF_F32 if is_f32 else _BEYOND_THE_PASSES[target.name]
    needed = instruction.cycles // _CYCLES_IN_A_PASS + beyond

    statements, labels = _parse(assembly)
    starts = [position for position, each in enumerate(statements) if each.is_matrix]
    assert starts, "the kernel has no matrix instruction"
    return [
        f"`{statements[position]}` follows `{statements[start]}` after {waited} of {needed}"
        for start in starts
        for position, waited in _within(needed, start, statements, labels)
        if _uses_result(statements[position], statements[start])
    ]


def _parse(assembly):
    statements, labels = [], {}
    for line in assembly.splitlines():
        line = line.partition(";")[0].strip()
        if label := re.fullmatch(r"(\.L\w+):", line):
            labels[label[1]] = len(statements)
        elif re.match(r"(v|s|ds|buffer|global|flat|scratch)_", line):
            opcode, _, operands = line.partition(" ")
            statements.append(_Statement(opcode, operands.strip().split(", ")))
    return statements, labels


def _within(limit, start, statements, labels):
    """Each (position, wait states since `start`) that some path reaches in fewer than `limit`."""
    reached, pending = set(), [(start + 1, 0)]
    while pending:
        position, waited = state = pending.pop()
        if waited >= limit or state in reached:
            continue
        reached.add(state)
        statement = statements[position]
        if "branch" in statement.opcode:
            pending.append((labels[statement.operands[0]], waited + 1))
        if statement.opcode not in ("s_branch", "s_endpgm"):
            pending.append((position + 1, waited + statement.wait_states))
    return sorted(reached)


def _uses_result(statement, producer):
    result = _registers(producer.operands[0])
    operands = [_registers(each) for each in statement.operands]
    if statement.is_matrix:
        # SMFMAC accumulates in place, and its fourth operand is the index.
        destination, a, b, fourth = operands[:4]
        c, inputs = (
            (destination, [a, b, fourth]) if "smfmac" in statement.opcode else (fourth, [a, b])
        )
        # The matrix unit forwards a whole result to the C of the same instruction.
        is_forwarded = statement.opcode == producer.opcode and c == result
        operands = inputs if is_forwarded else [*inputs, c]
    return any(each & result for each in operands)


def _registers(operand):
    """As in v7, a[0:15] or -|v3|."""
    found = re.search(r"\b([va])(?:(\d+)\b|\[(\d+):(\d+)\])", operand)
    if not found:
        return set()
    file, single, first, last = found.groups()
    return {(file, number) for number in range(int(single or first), int(single or last) + 1)}
