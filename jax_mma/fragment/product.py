"""One matrix instruction: on the device if it has it, and otherwise as the catalog describes it."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mma.fragment import probe
from jax_mma.fragment.memory import positions_in
from jax_mma.fragment.operand import ROLES, set_modifier
from jax_mma.fragment.probe import Modifiers
from jax_mma.fragment.types import Fragment, SparseIndex, require_fragment
from jax_mma.isa.dtypes import F32, TF32
from jax_mma.isa.instruction import Instruction
from jax_mma.runtime.device import (
    Device,
    current_device,
    current_stand_in,
    platform_of,
    register_call,
)

_MAX_SPARSE_CBSZ = 3
_MAX_TF32 = np.float32(float.fromhex("0x1.FFCp127"))


def mma(
    a: Fragment,
    b: Fragment,
    c: Fragment,
    index: SparseIndex | None = None,
    *,
    cbsz: int = 0,
    abid: int = 0,
    selector: int = 0,
) -> Fragment:
    """`a @ b + c` for each block, as a new C.

    If the default device has the instruction, it runs it. Nothing guards that result, so a wrong
    lane map in the catalog shows as a wrong product. Elsewhere plain JAX follows the catalog, and
    may differ from the hardware in the last bits.

    Args:
      a, b, c: Fragments of one instruction, with these roles.
      index: For a sparse instruction, from `load_index`.
      cbsz, abid: AMD's. SMFMAC reads index set `abid` if `cbsz` is 0, and set 0 otherwise. In a
        multi-block MFMA, each group of `2**cbsz` blocks uses the A of its block `abid`.
      selector: NVIDIA's choice of the index set.
    """
    for role, fragment in zip(ROLES, (a, b, c), strict=True):
        require_fragment(fragment, role.lower())
        if (fragment.instruction, fragment.role) != (a.instruction, role):
            raise ValueError(
                f"{role.lower()} must be the {role} of {a.instruction.name}, but is {fragment!r}. "
                f'Load it with that instruction and the role "{role}".'
            )
    modifiers = _modifiers(a.instruction, cbsz, abid, selector)
    _check_index(a.instruction, index, modifiers)
    return replace(c, values=_multiply(current_device(), modifiers, a, b, c, index))


def _modifiers(instruction: Instruction, cbsz: int, abid: int, selector: int) -> Modifiers:
    def checked(name: str, value: int, limit: int) -> int:
        if not isinstance(value, int | np.integer):
            raise TypeError(f"{name} is part of the instruction. Pass an int that is not traced.")
        if not 0 <= value <= limit:
            remedy = f"Use 0 to {limit}." if limit else "Leave it out."
            if name != "cbsz" and instruction.index_sets > 1 and not limit:
                remedy = f"Choose the index set with `{set_modifier(instruction)}`."
            elif name == "abid" and instruction.family == "mfma" and instruction.blocks > 1:
                remedy = "It must be below 2**cbsz."
            raise ValueError(f"{instruction.name} does not take {name}={value}. {remedy}")
        return int(value)

    if instruction.family != "mfma":
        checked("cbsz", cbsz, 0)
        checked("abid", abid, 0)
        return Modifiers(0, checked("selector", selector, instruction.index_sets - 1))
    checked("selector", selector, 0)
    max_cbsz = _MAX_SPARSE_CBSZ if instruction.sparse else instruction.blocks.bit_length() - 1
    cbsz = checked("cbsz", cbsz, max_cbsz)
    choices = instruction.index_sets if instruction.sparse else 2**cbsz
    return Modifiers(cbsz, checked("abid", abid, choices - 1))


def _index_set(modifiers: Modifiers) -> int:
    return 0 if modifiers.cbsz else modifiers.choice


def _check_index(instruction: Instruction, index: SparseIndex | None, modifiers: Modifiers) -> None:
    if not instruction.sparse:
        if index is not None:
            raise ValueError(f"{instruction.name} is dense and takes no index. Leave it out.")
        return
    if not isinstance(index, SparseIndex) or index.instruction != instruction:
        raise ValueError(
            f"{instruction.name} needs its own index operand, but got {index!r}. Make it with "
            "fragment.load_index."
        )
    index.check()
    if (chosen := _index_set(modifiers)) >= index.sets:
        raise ValueError(
            f"{set_modifier(instruction)}={chosen} chooses a set that {index!r} lacks. Pass "
            f"sets={chosen + 1} to fragment.load_index."
        )


@partial(jax.jit, static_argnums=(0, 1))
def _multiply(device: Device, modifiers: Modifiers, *operands: Any) -> jax.Array:
    by_catalog = partial(_by_catalog, modifiers)
    if device.target.name not in operands[0].instruction.targets:
        return by_catalog(*operands)

    on_device = jax.custom_jvp(partial(probe.run, device, modifiers))
    on_device.defjvp(
        lambda primals, tangents: (on_device(*primals), jax.jvp(by_catalog, primals, tangents)[1])
    )
    platform = "cpu"
    if device != current_stand_in():
        platform = platform_of(device.target)
        register_call(platform)
    # Operands that are committed to the CPU take the product there, whatever the default device.
    return lax.platform_dependent(*operands, default=by_catalog, **{platform: on_device})


def _round_to_tf32(values: jax.Array) -> jax.Array:
    """Rounds to the nearest tf32. As in the kernels, a finite value never becomes infinite."""
    is_too_large = jnp.isfinite(values) & (jnp.abs(values) > _MAX_TF32)
    limited = jnp.where(is_too_large, jnp.copysign(_MAX_TF32, values), values)
    return lax.reduce_precision(limited, exponent_bits=8, mantissa_bits=TF32.significant_bits - 1)


def _by_catalog(
    modifiers: Modifiers, a: Fragment, b: Fragment, c: Fragment, index: SparseIndex | None
) -> jax.Array:
    instruction = c.instruction
    accumulator_type = instruction.c_type if instruction.c_type.bits >= 32 else F32

    def blocks_of(fragment: Fragment) -> jax.Array:
        blocks = fragment.operand.from_lanes(fragment.values.astype(accumulator_type.name))
        return _round_to_tf32(blocks) if fragment.operand.type == TF32 else blocks

    left, right = blocks_of(a), blocks_of(b)
    if index is None:
        group_starts = np.arange(instruction.blocks) >> modifiers.cbsz << modifiers.cbsz
        products = jnp.matmul(left[group_starts + modifiers.choice], right, precision="highest")
    else:
        # Only the rows of B that face a kept value are read, so NaN in the others does no harm.
        group_starts = np.arange(instruction.stored_k) // 2 * 4
        kept_k = group_starts + positions_in(index, _index_set(modifiers))
        products = jnp.einsum("bmk,bmkn->bmn", left, right[:, kept_k], precision="highest")
    return c.operand.to_lanes(products + blocks_of(c)).astype(c.dtype)
