"""Renders the one wgmma variant that a kernel uses."""

from jax_mma.compiler.asm import Asm
from jax_mma.isa.instruction import Instruction

_HEADER = """\
#pragma once

#include "common/numbers.cuh"

namespace jax_mma {{

struct Instruction {{
  using A = {instruction.a_type.cpp};
  using Accumulator = {instruction.c_type.cpp};
  static constexpr uint32_t kM = {instruction.m}, kN = {instruction.n}, kK = {instruction.k};
  static constexpr bool kSparse = {sparse};

  template <{options}>
  static JAX_MMA_DEVICE void multiply({parameters}) {{
    {statement}
  }}
}};

}}  // namespace jax_mma
"""


def wgmma_header(
    instruction: Instruction, *, a_in_registers: bool, a_transposed: bool, b_transposed: bool
) -> str:
    asm = Asm()
    values = instruction.n // 2
    operands = [asm.vector("+r" if instruction.c_type.integer else "+f", "d[{}]", values)]
    operands.append(asm.vector("r", "a[{}]", 4) if a_in_registers else asm.bind("l", "a"))
    operands.append(asm.bind("l", "b"))
    if instruction.sparse:
        operands += [asm.bind("r", "metadata"), asm.bind("n", "kSelector")]
    operands.append(asm.bind("n", "uint32_t{kAccumulate}"))
    if not instruction.c_type.integer:
        operands += ["1", "1"]  # the signs of A and B
    if instruction.a_type.bits == 16:
        transposes = [b_transposed] if a_in_registers else [a_transposed, b_transposed]
        operands += [str(int(transposed)) for transposed in transposes]

    types = ".".join(
        each.short_name for each in (instruction.c_type, instruction.a_type, instruction.b_type)
    )
    sparse = ".sp" if instruction.sparse else ""
    shape = f"m{instruction.m}n{instruction.n}k{instruction.k}"
    mnemonic = f"wgmma.mma_async{sparse}.sync.aligned.{shape}.{types}"
    a = "const uint32_t (&a)[4]" if a_in_registers else "uint64_t a"
    metadata = ", uint32_t metadata" if instruction.sparse else ""
    return _HEADER.format(
        instruction=instruction,
        sparse=str(instruction.sparse).lower(),
        options="bool kAccumulate" + (", uint32_t kSelector" if instruction.sparse else ""),
        parameters=f"{instruction.c_type.cpp} (&d)[{values}], {a}, uint64_t b{metadata}",
        statement=asm.statement(mnemonic, operands),
    )
