"""Turns the asm statement of a rendered matrix instruction into a call to the machine.

The operands are bound by their place in PTX's syntax, and not by their names in the wrapper, so
that the call does what the statement says and not what it was meant to say.
"""

import re
from dataclasses import dataclass

_STRING = r'"(?:[^"\\]|\\.)*"'
_ASM = re.compile(
    rf"asm\s+volatile\s*\(\s*(?P<template>{_STRING})(?P<operands>(?:{_STRING}|[^;\"])*)\)\s*;"
)
_BINDING = re.compile(r'"([^"]+)"\s*\(((?:[^()]|\([^()]*\))*)\)')
_WGMMA = re.compile(
    r"wgmma\.mma_async(?P<sparse>\.sp)?\.sync\.aligned\.m64n(?P<n>\d+)k(?P<k>\d+)"
    r"\.(?P<d>\w+)\.(?P<a>\w+)\.(?P<b>\w+)\s+(?P<operands>[^;]*);"
)


class InstructionError(Exception):
    """The statement is not valid PTX, or not an instruction that is emulated."""


@dataclass(frozen=True)
class _Family:
    """Input types that may be paired with each other."""

    inputs: tuple[str, ...]
    accumulator: str
    dense_k: int


_FAMILIES = (
    _Family(("f16",), "f32", 16),
    _Family(("bf16",), "f32", 16),
    _Family(("tf32",), "f32", 8),
    _Family(("e4m3", "e5m2"), "f32", 32),
    _Family(("s8", "u8"), "s32", 32),
)


def translate(header: str) -> str:
    return '#include "arch/base.cuh"\n' + _ASM.sub(_translate_statement, header)


def _translate_statement(statement: re.Match[str]) -> str:
    ptx = statement["template"][1:-1].strip()
    wgmma = _WGMMA.fullmatch(ptx)
    if not wgmma:
        raise InstructionError(f"no emulated instruction has the form {ptx!r}")
    try:
        return _wgmma_call(wgmma, _Operands(wgmma["operands"], statement["operands"]))
    except InstructionError as error:
        raise InstructionError(f"{error}, in {ptx!r}") from None


class _Operands:
    """An instruction's operands, to be taken in order as C++ expressions."""

    def __init__(self, ptx: str, bindings: str):
        self._tokens = re.findall(r"\{[^}]*\}|[^,\s][^,]*", ptx)
        self._bindings: list[tuple[str, str]] = _BINDING.findall(bindings)

    def next_is_vector(self) -> bool:
        return bool(self._tokens) and self._tokens[0].startswith("{")

    def scalar(self, role: str, constraint: str) -> str:
        return self._expression(self._take(role), role, constraint)

    def vector(self, role: str, constraint: str, length: int) -> list[str]:
        tokens = self._take(role).strip("{}").split(",")
        if len(tokens) != length:
            raise InstructionError(f"{role} needs {length} registers, not {len(tokens)}")
        return [self._expression(token.strip(), role, constraint) for token in tokens]

    def finish(self) -> None:
        if self._tokens:
            raise InstructionError(f"operand {self._tokens[0]} is one too many")

    def _take(self, role: str) -> str:
        if not self._tokens:
            raise InstructionError(f"the operands end before {role}")
        return self._tokens.pop(0).strip()

    def _expression(self, token: str, role: str, constraint: str) -> str:
        if constraint == "n" and re.fullmatch(r"-?\d+", token):
            return token
        if re.fullmatch(r"%\d+", token) and int(token[1:]) < len(self._bindings):
            bound_constraint, expression = self._bindings[int(token[1:])]
            if bound_constraint == constraint:
                return expression.strip()
        raise InstructionError(f'{role} must be bound with "{constraint}", and {token} is not')


def _check_types_and_shape(wgmma: re.Match[str]) -> None:
    d, a, b = wgmma.group("d", "a", "b")
    n, k = int(wgmma["n"]), int(wgmma["k"])
    for family in _FAMILIES:
        if d == family.accumulator and a in family.inputs and b in family.inputs:
            break
    else:
        raise InstructionError(f"no emulated wgmma multiplies {a} by {b} into {d}")
    n_step = 16 if d == "s32" and n > 32 else 8
    if k != family.dense_k * (2 if wgmma["sparse"] else 1) or n % n_step or not 8 <= n <= 256:
        raise InstructionError(f"m64n{n}k{k} is no shape of this wgmma")


def _wgmma_call(wgmma: re.Match[str], operands: _Operands) -> str:
    _check_types_and_shape(wgmma)
    floating = wgmma["d"] == "f32"
    d = operands.vector("d", "+f" if floating else "+r", int(wgmma["n"]) // 2)
    if d != [f"d[{i}]" for i in range(len(d))]:
        raise InstructionError("the accumulators must be d[0], d[1] and so on")

    a_in_registers = operands.next_is_vector()
    uniform = {
        "n": wgmma["n"],
        "a_type": f"emulator::Type::{wgmma['a']}",
        "b_type": f"emulator::Type::{wgmma['b']}",
        "sparse": "true" if wgmma["sparse"] else "false",
        "a_in_registers": "true" if a_in_registers else "false",
    }
    per_thread = {"d": "d"}
    if a_in_registers:
        per_thread["a"] = "{" + ", ".join(operands.vector("a", "r", 4)) + "}"
    else:
        uniform["a_descriptor"] = operands.scalar("a-desc", "l")
    uniform["b_descriptor"] = operands.scalar("b-desc", "l")
    if wgmma["sparse"]:
        per_thread["metadata"] = operands.scalar("sp-meta", "r")
        uniform["selector"] = operands.scalar("sp-sel", "n")
    uniform["scale_d"] = operands.scalar("scale-d", "n")
    if floating:
        uniform["scale_a"] = operands.scalar("imm-scale-a", "n")
        uniform["scale_b"] = operands.scalar("imm-scale-b", "n")
    if wgmma["a"] in ("f16", "bf16"):
        if not a_in_registers:
            uniform["transpose_a"] = operands.scalar("imm-trans-a", "n")
        uniform["transpose_b"] = operands.scalar("imm-trans-b", "n")
    operands.finish()
    return f"emulator::wgmma({_initializer({'uniform': _initializer(uniform), **per_thread})});"


def _initializer(members: dict[str, str]) -> str:
    return "{" + ", ".join(f".{name} = {value}" for name, value in members.items()) + "}"
