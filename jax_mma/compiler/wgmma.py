"""Renders the one wgmma variant that a kernel uses. An asm statement's operands cannot be a pack."""

from itertools import count

from jax_mma.isa.instruction import Instruction

_HEADER = """\
#pragma once

#include "tile/numbers.cuh"

namespace jax_mma {{

struct Instruction {{
  using A = {row.a_type.cpp};
  using Accumulator = {row.c_type.cpp};
  static constexpr uint32_t kM = {row.m}, kN = {row.n}, kK = {row.k};
  static constexpr bool kSparse = {sparse};

  template <{options}>
  static JAX_MMA_DEVICE void multiply({parameters}) {{
    asm volatile("{ptx};"
                 : {outputs}
                 : {inputs});
  }}
}};

}}  // namespace jax_mma
"""


def wgmma_header(
    row: Instruction, *, a_in_registers: bool, a_transposed: bool, b_transposed: bool
) -> str:
    numbers = count()
    inputs: list[str] = []

    def bind(constraint: str, value: str) -> str:
        inputs.append(f'"{constraint}"({value})')
        return f"%{next(numbers)}"

    def vector(operands: list[str]) -> str:
        return "{" + ", ".join(operands) + "}"

    values = row.n // 2
    outputs = [f'"+{"r" if row.c_type.integer else "f"}"(d[{i}])' for i in range(values)]
    operands = [vector([f"%{next(numbers)}" for _ in outputs])]
    if a_in_registers:
        operands.append(vector([bind("r", f"a[{i}]") for i in range(4)]))
    else:
        operands.append(bind("l", "a"))
    operands.append(bind("l", "b"))
    if row.sparse:
        operands += [bind("r", "metadata"), bind("n", "kSelector")]
    operands.append(bind("n", "uint32_t{kAccumulate}"))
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
        ptx=f"{mnemonic} {', '.join(operands)}",
        outputs=", ".join(outputs),
        inputs=", ".join(inputs),
    )
