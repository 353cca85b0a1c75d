"""Runs one instruction on a device, on the fragments' registers as they are."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_mma.arrays import fp6
from jax_mma.compiler.render import Members, instantiate
from jax_mma.compiler.source import KernelSource
from jax_mma.compiler.warp_instruction import warp_instruction_header
from jax_mma.compiler.wgmma import wgmma_header
from jax_mma.fragment.operand import ROLES, operand_of
from jax_mma.fragment.types import Fragment, SparseIndex
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan.launch import Launch, Pointer
from jax_mma.runtime import record
from jax_mma.runtime.device import Device


class Modifiers(NamedTuple):
    """The instruction's constant operands."""

    cbsz: int = 0
    choice: int = 0  # AMD's abid or NVIDIA's selector


def source(instruction: Instruction, modifiers: Modifiers, target: Target) -> KernelSource:
    members: Members = {
        "kThreads": _threads(instruction, target),
        "kCtasPerSm": 1,
        "kN": instruction.n,
        "kK": instruction.k,
        **{f"k{role}Bytes": operand_of(instruction, role).nbytes for role in ROLES},
        "kSet": modifiers.choice if instruction.sparse else 0,
        "kBlock": 0 if instruction.sparse else modifiers.choice,
        "kCbsz": modifiers.cbsz,
    }
    if instruction.family == "wgmma":
        header = wgmma_header(
            instruction, a_in_registers=True, a_transposed=False, b_transposed=False
        )
        return instantiate("WgmmaProbe", ["fragment/wgmma.cuh"], members, header, target)
    kernel = "WmmaProbe" if instruction.family == "wmma" else "RegisterProbe"
    return instantiate(
        kernel, ["fragment/warp.cuh"], members, warp_instruction_header(instruction), target
    )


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
    names = [*buffers, "result"]
    launch = Launch(
        blocks=1,
        threads=_threads(instruction, device.target),
        cluster_blocks=1,
        shared_bytes=sum(
            each.operand.nbytes for each in (a, b, c) if not each.operand.in_registers
        ),
        arguments=[
            Pointer(name if name in names else None) for name in ("a", "b", "c", "index", "result")
        ],
    )
    binary = device.compile(source(instruction, modifiers, device.target))
    result = jax.ShapeDtypeStruct(c.values.shape, c.dtype)
    call = jax.ffi.ffi_call(device.call_name, result, vmap_method="sequential")
    return call(*buffers.values(), record=record.encode(launch, binary, names), binary=binary)


def _threads(instruction: Instruction, target: Target) -> int:
    return instruction.c_layout.threads if instruction.c_layout else target.warp_threads


def _packed(fragment: Fragment) -> jax.Array:
    """An array whose memory is that of the registers."""
    bits = fragment.operand.type.bits
    if bits == 6:
        return fp6.pack(fragment.values, fragment.dtype)
    if bits == 4:
        codes = lax.bitcast_convert_type(fragment.values, jnp.uint4).astype(jnp.uint8)
        return codes[:, 0::2] | codes[:, 1::2] << 4
    return fragment.values
