"""Runs one instruction on a device, on the fragments' registers as they are."""

from typing import NamedTuple

import jax

from jax_mma.arrays import fp6
from jax_mma.compiler.render import instantiate
from jax_mma.compiler.source import KernelSource
from jax_mma.compiler.warp_instruction import warp_instruction_header
from jax_mma.compiler.wgmma import wgmma_header
from jax_mma.fragment.operand import operands_of
from jax_mma.fragment.types import Fragment, SparseIndex
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan.config import Members
from jax_mma.plan.launch import Launch, Pointer
from jax_mma.runtime.device import Device


class Modifiers(NamedTuple):
    """The instruction's constant operands."""

    cbsz: int = 0
    choice: int = 0  # AMD's abid or NVIDIA's selector


def source(instruction: Instruction, modifiers: Modifiers, target: Target) -> KernelSource:
    members: Members = {
        "kCtasPerSm": 1,
        "kN": instruction.n,
        "kK": instruction.k,
        **{f"k{each.name}Bytes": each.nbytes for each in operands_of(instruction)},
        "kSet": modifiers.choice if instruction.sparse else 0,
        "kBlock": 0 if instruction.sparse else modifiers.choice,
        "kCbsz": modifiers.cbsz,
    }
    if instruction.family == "wgmma":
        kernel, include = "WgmmaProbe", "fragment/wgmma.cuh"
        header = wgmma_header(
            instruction, a_in_registers=True, a_transposed=False, b_transposed=False
        )
    else:
        kernel = "WmmaProbe" if instruction.family == "wmma" else "RegisterProbe"
        include, header = "fragment/warp.cuh", warp_instruction_header(instruction)
    return instantiate(kernel, [include], members, header, _launch(instruction, target), target)


def run(
    device: Device,
    modifiers: Modifiers,
    a: Fragment,
    b: Fragment,
    c: Fragment,
    index: SparseIndex | None,
) -> jax.Array:
    """The values of the new C."""
    instruction = c.instruction
    buffers = {"a": _packed(a), "b": _packed(b), "c": c.values}
    if index is not None:
        buffers["index"] = index.values
    binary = device.compile(source(instruction, modifiers, device.target)).code
    result = jax.ShapeDtypeStruct(c.values.shape, c.dtype)
    return device.call(_launch(instruction, device.target), binary, buffers, result)


def _launch(instruction: Instruction, target: Target) -> Launch:
    return Launch(
        ctas=1,
        threads=instruction.c_layout.threads if instruction.c_layout else target.warp_threads,
        cluster_ctas=1,
        smem_bytes=sum(each.nbytes for each in operands_of(instruction) if not each.in_registers),
        parameters={
            **{name: Pointer(name) for name in "abc"},
            "index": Pointer("index" if instruction.sparse else None),
            "result": Pointer("output"),
        },
    )


def _packed(fragment: Fragment) -> jax.Array:
    """An array whose memory is that of the registers. XLA itself packs 4-bit values."""
    is_six_bit = fragment.operand.type.bits == 6
    return fp6.pack(fragment.values, fragment.dtype) if is_six_bit else fragment.values
