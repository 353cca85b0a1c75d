"""Renders the one wgmma variant that a kernel uses."""

from jax_mma.compiler.asm import Asm
from jax_mma.isa.instruction import Instruction

_HEADER = """\
#pragma once

#include "common/numbers.cuh"

namespace jax_mma {{

struct Instruction {{
  using A = {row.a_type.cpp};
  using Accumulator = {row.c_type.cpp};
  static constexpr uint32_t kM = {row.m}, kN = {row.n}, kK = {row.k};
  static constexpr bool kSparse = {sparse};

  template <{options}>
  static JAX_MMA_DEVICE void multiply({parameters}) {{
    {statement}
  }}
}};

}}  // namespace jax_mma
"""


def wgmma_header(
    row: Instruction, *, a_in_registers: bool, a_transposed: bool, b_transposed: bool
) -> str:
    asm = Asm()
    values = row.n // 2
    operands = [asm.vector("+r" if row.c_type.integer else "+f", "d[{}]", values)]
    operands.append(asm.vector("r", "a[{}]", 4) if a_in_registers else asm.bind("l", "a"))
    operands.append(asm.bind("l", "b"))
    if row.sparse:
        operands += [asm.bind("r", "metadata"), asm.bind("n", "kSelector")]
    operands.append(asm.bind("n", "uint32_t{kAccumulate}"))
    if not row.c_type.integer:
        operands += ["1", "1"]  # the signs of A and B
    if row.a_type.bits == 16:
        transposes = [b_transposed] if a_in_registers else [a_transposed, b_transposed]
        operands += [str(int(transposed)) for transposed in transposes]

    types = ".".join(each.short_name for each in (row.c_type, row.a_type, row.b_type))
    sparse = ".sp" if row.sparse else ""
    mnemonic = f"wgmma.mma_async{sparse}.sync.aligned.m{row.m}n{row.n}k{row.k}.{types}"
    a = "const uint32_t (&a)[4]" if a_in_registers else "uint64_t a"
    metadata = ", uint32_t metadata" if row.sparse else ""
    return _HEADER.format(
        row=row,
        sparse=str(row.sparse).lower(),
        options="bool kAccumulate" + (", uint32_t kSelector" if row.sparse else ""),
        parameters=f"{row.c_type.cpp} (&d)[{values}], {a}, uint64_t b{metadata}",
        statement=asm.statement(mnemonic, operands),
    )
