"""Renders a warp-level instruction as `struct Instruction`.

`multiply<kSet, kBlock>(c, a, b, index)` takes A and B as the words of their registers. kSet selects
the sparse index set, and kBlock is the block of A that a multi-block MFMA broadcasts, if any.
A third parameter overrides AMD's cbsz, which otherwise broadcasts to all blocks or to none.
Only a header `with_scales` reads the two further arguments, whose low bytes are e8m0 scales.
"""

from jax_mma.compiler.asm import Asm
from jax_mma.isa.amd import SCALED_FORMATS
from jax_mma.isa.dtypes import BF16, F16, F32, F64, S32, TF32, NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.plan.problem import ceil_div

_HEADER = """\
#pragma once

#include "{include}"
#include "common/numbers.cuh"

namespace jax_mma {{

struct Instruction {{
  using A = {instruction.a_type.cpp};
  using B = {instruction.b_type.cpp};
  using C = {instruction.c_type.cpp};
  using Accumulator = {accumulator};
  static constexpr uint32_t kAWords = {a_words}, kBWords = {b_words};
  static constexpr bool kSparse = {sparse}, kOpaque = {opaque};
  static constexpr int32_t kNoBroadcast = -1;

  template <uint32_t kSet, int32_t kBlock, uint32_t kCbsz = (kBlock < 0 ? 0 : {whole_broadcast})>
  static JAX_MMA_DEVICE void multiply(Accumulator& c, Words<kAWords> a, Words<kBWords> b,
                                      uint32_t index, uint32_t a_scale = 0, uint32_t b_scale = 0) {{
    {multiply}
  }}
{more}}};

}}  // namespace jax_mma
"""

_WMMA_MEMORY = """
  // `start` is in shared memory, and strides count elements. A is stored by rows and B by columns.
  static JAX_MMA_DEVICE void load_a(Words<kAWords>& a, uint32_t start, uint32_t stride) {{
    {load_a}
  }}
  static JAX_MMA_DEVICE void load_b(Words<kBWords>& b, uint32_t start, uint32_t stride) {{
    {load_b}
  }}
  static JAX_MMA_DEVICE void load_c(Accumulator& c, uint32_t start, uint32_t stride) {{
    {load_c}
  }}
  template <bool kMMajor>
  static JAX_MMA_DEVICE void store(uint32_t start, uint32_t stride, const Accumulator& c) {{
    if constexpr (kMMajor) {{
      {store_columns}
    }} else {{
      {store_rows}
    }}
  }}
"""

# The C++ type and the asm constraint of a register that holds each type.
_REGISTERS = {F64: ("double", "d"), F32: ("float", "f"), S32: ("int32_t", "r")}
_WORD = ("uint32_t", "r")


def warp_instruction_header(instruction: Instruction, *, with_scales: bool = False) -> str:
    a_words, b_words, c_words = register_words(instruction)
    if instruction.builtin:
        accumulator = _vector(instruction, instruction.c_type, c_words)
        multiply, more = _builtin_call(instruction, a_words, b_words, with_scales), ""
    else:
        c_registers = c_words // 2 if instruction.c_type == F64 else c_words
        accumulator = f"Array<{_REGISTERS.get(instruction.c_type, _WORD)[0]}, {c_registers}>"
        multiply = _ptx_product(instruction, a_words, b_words, c_registers)
        more = (
            _wmma_memory(instruction, a_words, b_words, c_registers)
            if instruction.family == "wmma"
            else ""
        )
    return _HEADER.format(
        instruction=instruction,
        include="arch/vectors.cuh" if instruction.builtin else "arch/memory.cuh",
        accumulator=accumulator,
        a_words=a_words,
        b_words=b_words,
        sparse=str(instruction.sparse).lower(),
        opaque=str(instruction.family == "wmma").lower(),
        whole_broadcast=instruction.blocks.bit_length() - 1,
        multiply=multiply,
        more=more,
    )


def register_words(instruction: Instruction) -> tuple[int, int, int]:
    """The 32-bit words that a thread holds of A, B and C."""
    lanes = instruction.a_layout.threads if instruction.a_layout else 32
    sizes = (
        instruction.m * instruction.stored_k,
        instruction.k * instruction.n,
        instruction.m * instruction.n,
    )
    a, b, c = (
        ceil_div(size * instruction.blocks * element.bits, 32 * lanes)
        for size, element in zip(
            sizes, (instruction.a_type, instruction.b_type, instruction.c_type), strict=True
        )
    )
    # Whatever the shape, wmma keeps f16 operands in eight registers, with repeats.
    return (8, 8, c) if instruction.family == "wmma" and instruction.a_type == F16 else (a, b, c)


def _ptx_product(instruction: Instruction, a_words: int, b_words: int, c_registers: int) -> str:
    asm = Asm()

    def operand(name: str, words: int) -> str:
        if instruction.a_type == F64:
            return asm.vector(
                "d", f"arch::bit_cast<Array<double, {words // 2}>>({name})[{{}}]", words // 2
            )
        return asm.vector(
            "r",
            f"arch::round_to_tf32({name}[{{}}])" if instruction.a_type == TF32 else name + "[{}]",
            words,
        )

    c = asm.vector("+" + _REGISTERS.get(instruction.c_type, _WORD)[1], "c[{}]", c_registers)
    operands = [c, operand("a", a_words), operand("b", b_words), c]
    if instruction.sparse:
        operands += [asm.bind("r", "index"), asm.bind("n", "kSet")]

    shape = f"m{instruction.m}n{instruction.n}k{instruction.k}"
    types = [instruction.c_type, instruction.a_type, instruction.b_type, instruction.c_type]
    if instruction.family == "wmma":
        stem = f"wmma.mma.sync.aligned.row.col.{shape}"
        if instruction.a_type == F16:
            types = [instruction.c_type, instruction.c_type]  # PTX leaves f16 inputs unnamed.
    else:
        sparse = ".sp::ordered_metadata" if instruction.sparse else ""
        stem = f"mma{sparse}.sync.aligned.{shape}.row.col"
    return asm.statement(".".join([stem, *(each.short_name for each in types)]), operands)


def _wmma_memory(instruction: Instruction, a_words: int, b_words: int, c_registers: int) -> str:
    def statement(
        action: str, order: str, element: NumberType, constraint: str, length: int
    ) -> str:
        asm = Asm()
        variable = "c" if action == "store.d" else action.removeprefix("load.")
        registers = asm.vector(constraint, variable + "[{}]", length)
        address = f"[{asm.bind('r', 'start')}]"
        operands = [address, registers] if action == "store.d" else [registers, address]
        operands.append(asm.bind("r", "stride"))
        shape = f"m{instruction.m}n{instruction.n}k{instruction.k}"
        mnemonic = f"wmma.{action}.sync.aligned.{order}.{shape}.shared"
        return asm.statement(f"{mnemonic}.{element.short_name}", operands, touches_memory=True)

    c_constraint = _REGISTERS.get(instruction.c_type, _WORD)[1]
    return _WMMA_MEMORY.format(
        load_a=statement("load.a", "row", instruction.a_type, "=r", a_words),
        load_b=statement("load.b", "col", instruction.b_type, "=r", b_words),
        load_c=statement("load.c", "row", instruction.c_type, "=" + c_constraint, c_registers),
        store_columns=statement("store.d", "col", instruction.c_type, c_constraint, c_registers),
        store_rows=statement("store.d", "row", instruction.c_type, c_constraint, c_registers),
    )


def _vector(instruction: Instruction, element: NumberType, words: int) -> str:
    """The C++ type in which a builtin takes `words` registers of `element`."""
    if element == F16:
        scalar = (
            "arch::StorageHalf"
            if instruction.family == "rdna" and instruction.sparse
            else "arch::Half"
        )
    elif element == BF16:
        scalar = "arch::BrainFloat" if instruction.targets == ("gfx950",) else "int16_t"
    elif (
        element.bits <= 8 and words == 2 and instruction.family == "mfma" and not instruction.sparse
    ):
        return "int64_t"
    else:
        scalar = _REGISTERS[element.stored if element.bits >= 32 else S32][0]
    length = 32 * words // (element.bits if element.bits >= 16 else 32)
    return f"arch::Vector<{scalar}, {length}>" if length > 1 else scalar


def _builtin_call(instruction: Instruction, a_words: int, b_words: int, with_scales: bool) -> str:
    scaled = bool(instruction.scale_k)

    def operand(name: str, element: NumberType, words: int) -> str:
        if scaled:  # it takes eight words, and ignores those that a narrow format leaves
            name, words = f"padded<8>({name})", 8
        value = f"arch::bit_cast<{_vector(instruction, element, words)}>({name})"
        is_signed = str(element.significant_bits < element.bits).lower()
        return (
            f"{is_signed}, {value}" if instruction.family == "rdna" and element.integer else value
        )

    arguments = [
        operand("a", instruction.a_type, a_words),
        operand("b", instruction.b_type, b_words),
        "c",
    ]
    if instruction.sparse:
        arguments.append("int32_t(index)")
    if scaled:
        # Scales that are the constant 0 select the form without scales, a factor of 1.
        formats = (
            str(SCALED_FORMATS.index(each)) for each in (instruction.a_type, instruction.b_type)
        )
        a_scale, b_scale = ("a_scale", "b_scale") if with_scales else ("0", "0")
        arguments += [*formats, "0", a_scale, "0", b_scale]
    elif instruction.family == "rdna":
        if instruction.a_type.integer:
            arguments.append("false")  # The accumulator wraps, and does not saturate.
    elif instruction.sparse:
        arguments += ["kCbsz", "kSet"]  # kSet is abid
    else:
        arguments += ["kCbsz", "kBlock < 0 ? 0 : kBlock", "0"]
    return f"c = __builtin_amdgcn_{instruction.builtin}({', '.join(arguments)});"
