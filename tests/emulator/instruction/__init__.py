"""Turns the matrix instructions of a rendered header into calls to the machine.

Operands are bound by their place in PTX's syntax or in the builtin's signature, and not by their
names in the wrapper, so that a call does what the source says and not what it was meant to say.
"""

import re

from tests.emulator.instruction import amd, asm, mma, wgmma, wmma
from tests.emulator.instruction.form import InstructionError
from tests.emulator.processors import Processor

__all__ = ["InstructionError", "translate"]

_PTX_TRANSLATORS = {"mma": mma.translate, "wmma": wmma.translate, "wgmma": wgmma.translate}
_BUILTIN = re.compile(r"__builtin_amdgcn_((?:mfma|smfmac|wmma|swmmac)_\w+)")


def translate(header: str, processor: Processor) -> str:
    def translate_statement(match: re.Match[str]) -> str:
        statement = asm.Statement.parse(match)
        try:
            translator = _PTX_TRANSLATORS.get(statement.mnemonic.partition(".")[0])
            if not translator:
                raise InstructionError("no emulated instruction has this form")
            return translator(statement.mnemonic, statement.operands, processor)
        except InstructionError as error:
            raise InstructionError(f"{error}, in {statement.ptx!r}") from None

    builtins = sorted(set(_BUILTIN.findall(header)))
    definitions = "".join(amd.define(name, f"emulated_{name}", processor) for name in builtins)
    body = _BUILTIN.sub(r"emulated_\1", asm.STATEMENT.sub(translate_statement, header))
    return f'#include "arch/base.cuh"\nnamespace jax_mma {{\n{definitions}}}\n{body}'
