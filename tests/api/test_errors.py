"""Bad input raises a Python error that names the cause and the remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_mma import Quantized, compress, dot_general, explain, isa, matmul, prune, quantize


def ones(*shape, dtype="bfloat16"):
    return jnp.ones(shape, dtype)


def pinned(name, target, dtype="bfloat16"):
    return explain(
        ones(8, 64, dtype=dtype), ones(64, 8, dtype=dtype), instruction=name, target=target
    )


def huge(*shape):
    return jax.ShapeDtypeStruct(shape, "bfloat16")


CASES = {
    r"contracted sizes 8 and 4 differ.*transpose_b": lambda: matmul(ones(2, 8), ones(4, 8)),
    r"batch axes do not broadcast": lambda: matmul(ones(2, 1, 4), ones(3, 4, 1)),
    r"wide unsigned bias.*Convert it": lambda: matmul(
        ones(4, dtype="int8"), ones(4, dtype="int8"), bias=np.uint32(2**31)
    ),
    r"an operand is a scalar": lambda: matmul(2.0, ones(4)),
    r"bias of shape \(3,\) does not broadcast to.*\(3, 2\)": lambda: matmul(
        ones(3, 4), ones(4, 2), bias=ones(3)
    ),
    r"c of shape \(2, 3, 2\)": lambda: matmul(ones(3, 4), ones(4, 2), c=ones(2, 3, 2)),
    r"b of shape \(4, 4\) is sparse along axis -1.*axis=-2": lambda: (
        ones(4) @ prune(ones(4, 4), -1)
    ),
    r"a of shape \(4, 4\) is sparse along axis -2.*axis=-1": lambda: (
        quantize(prune(ones(4, 4)), "int8") @ ones(4)
    ),
    r"not the contracted one": lambda: dot_general(
        ones(4), prune(ones(4, 4)), (((0,), (1,)), ((), ()))
    ),
    r"Only one operand can be sparse.*todense": lambda: prune(ones(4, 4), -1) @ prune(ones(4, 4)),
    r"indices are bfloat16.*astype": lambda: (
        ones(4) @ jax.tree.map(lambda leaf: leaf.astype("bfloat16"), prune(ones(4, 4)))
    ),
    r"Unknown backend 'cuda'": lambda: matmul(ones(4), ones(4), backend="cuda"),
    r"Unknown precision 'best'": lambda: matmul(ones(4), ones(4), precision="best"),
    r"jax_enable_x64": lambda: matmul(ones(4), ones(4), precision="F64_F64_F64"),
    r"activation must be a function": lambda: matmul(ones(4), ones(4), activation="gelu"),
    r"instruction must be a string.*name": lambda: pinned(isa.instructions("sm_80")[0], "sm_80"),
    r"returned a tuple, but must return one": lambda: matmul(
        ones(4), ones(4), activation=lambda x: (x, x)
    ),
    r"no arrays of float6_e2m3fn.*quantize": lambda: matmul(
        ones(4), ones(4), preferred_element_type="float6_e2m3fn"
    ),
    r"out_sharding names \['x'\].*set_mesh": lambda: matmul(
        ones(4), ones(4, 4), out_sharding=P("x")
    ),
    r'on cpu: .*dense.*backend="auto"': lambda: matmul(ones(4), ones(4), backend="mma"),
    r"no kernel multiplies int16; they take float64": lambda: explain(
        ones(4, dtype="int16"), ones(4, dtype="int16"), target="sm_90", backend="mma"
    ),
    r"on sm_75: no instruction here multiplies bfloat16.*float16": lambda: explain(
        ones(4), ones(4), target="sm_75", backend="mma"
    ),
    r"no size above": lambda: explain(huge(2**29, 8), huge(8, 8), target="sm_90", backend="mma"),
    r"Unknown target 'h100'.*sm_90": lambda: explain(ones(4), ones(4), target="h100"),
    r"Unknown target 'mi300'": lambda: isa.instructions("mi300"),
    r"'transposed' is not one of them": lambda: explain(ones(4), ones(4), transposed=True),
    r"no kernel to compile": lambda: explain(ones(4), ones(4)).compile(),
    r"cannot honour `instruction`": lambda: matmul(
        ones(4), ones(4), backend="xla", instruction="M16xN16xK16_B1"
    ),
    r"nearest name is 'mma.m16n8k16.f32.bf16.bf16'": lambda: pinned(
        "mma.m16n8k16.f32.bf16", "sm_80"
    ),
    r"gfx942 lacks M32xN32xK4_B1.*successor there is v_mfma_f32_32x32x8_bf16": lambda: pinned(
        "M32xN32xK4_B1", "gfx942"
    ),
    r"gfx950 lacks v_mfma_f32_16x16x2bf16.*v_mfma_f32_16x16x4_4b_bf16": lambda: pinned(
        "v_mfma_f32_16x16x2bf16", "gfx950"
    ),
    r"gfx942 lacks M16xN16xK16_B1.*v_mfma_i32_16x16x32_i8": lambda: pinned(
        "M16xN16xK16_B1", "gfx942", "int8"
    ),
    r"sm_90 lacks mma.m8n8k4.f32.f16.f16.*successor there is mma.m16n8k16": lambda: pinned(
        "mma.m8n8k4.f32.f16.f16", "sm_90", "float16"
    ),
    r"cpu lacks": lambda: matmul(ones(4), ones(4), instruction="M16xN16xK16_B1"),
    r"never widens": lambda: pinned("mma.m16n8k16.f32.bf16.bf16", "sm_80", "int8"),
    r"needs a sparse operand": lambda: pinned("mma.sp.m16n8k32.f32.bf16.bf16", "sm_80"),
    r"group \[0, 0:4\] has 4 non-zeros.*prune": lambda: compress([[1, 2, 3, 4]], axis=-1),
    r"group \[1, 4:8, 2\] has 3 non-zeros": lambda: compress(
        jnp.zeros((2, 8, 3)).at[1, 5:, 2].set(np.nan)
    ),
    r"2:4 along the other axis: pass axis=-1": lambda: compress(np.tile([1, 1, 0, 0], (4, 1))),
    r"cannot check that a traced array.*prune": lambda: jax.jit(compress)(ones(4, 4)),
    r"must be a multiple of 4. Pad": lambda: prune(ones(6, 4)),
    r"needs two axes": lambda: prune(ones(4)),
    r"axis=3 does not name axes": lambda: prune(ones(4, 4, 4), 3),
    r"scores must be real and have the matrix's shape": lambda: prune(ones(4, 4), scores=ones(4)),
    r"sparse already": lambda: prune(prune(ones(4, 4))),
    r"never expanded silently": lambda: np.asarray(prune(ones(4, 4))),
    r"Use `.mT`": lambda: prune(ones(2, 4, 4)).T,
    r"new values have shape \(4, 4\).*with_dense": lambda: prune(ones(4, 4)).with_values(
        ones(4, 4)
    ),
    r"scale of shape \(4,\) does not fit.*\[1, N\]": lambda: Quantized(ones(4, 4), ones(4)),
    r"scale of shape \(3, 4\) does not fit": lambda: Quantized(ones(4, 4), ones(3, 4)),
    r"to uint8 symmetrically.*int8": lambda: quantize(ones(4, 4), "uint8"),
    r"group_size=0 with axis=-2": lambda: quantize(ones(4, 4), "int8", group_size=0),
    r"cut 2:4 groups apart": lambda: quantize(prune(ones(4, 4)), "int8", group_size=2),
    r"scale_dtype=float16": lambda: quantize(ones(4, 4), "int8", scale_dtype="float16"),
    r"sparse along axis -1.*Pass axis=-1": lambda: quantize(prune(ones(4, 4), -1), "int8"),
    r"bfloat16 needs no scales.*astype": lambda: quantize(ones(4, 4), "bfloat16"),
    r"several fp8 types.*float8_e4m3fn": lambda: quantize(ones(4, 4), "fp8"),
    r"no useful derivative.*stop_gradient": lambda: jax.grad(
        lambda w: (ones(4) @ quantize(w, "int8")).sum()
    )(ones(4, 4)),
    r"Prune first": lambda: prune(quantize(ones(4, 4), "int8")),
    r"one matrix, but got a dict": lambda: prune({"w": ones(4, 4)}),
    r"quantized already": lambda: quantize(quantize(ones(4, 4), "int8"), "int4"),
}


@pytest.mark.parametrize("message", CASES)
def test_error(message):
    with pytest.raises((ValueError, TypeError), match=message):
        CASES[message]()
