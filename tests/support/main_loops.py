"""Plans for the benchmark's formats, and the instructions in their main loops."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp

import jax_mma
from jax_mma.bench import FORMATS
from jax_mma.settings import pinned
from tests.support.machine_code import SIZE

EXPERTS = 8


# These count iterations and work out addresses. The assembler's choice among them is arbitrary.
BOOKKEEPING = re.compile(
    r"U[A-Z0-9]+|IMAD|V?IADD3?|MOV|LEA|ISETP|P?LOP3|SHF|SEL|R2UR|NOP|LDC|VOTEU"
)


def opcodes(listing):
    return re.findall(r"\*/\s+(?:@\S+ )?\s*([A-Z][\w.]*)", listing)


def plans(name, tokens, target, *, grouped=False, gated=False, sparse=False, c=None, **pin):
    chosen = replace(FORMATS[name], sparse=True) if sparse else FORMATS[name]
    (x, w), options = chosen.shapes(tokens, SIZE, SIZE), chosen.options
    if grouped:
        is_transposed = options.pop("transpose_b")
        w = jax.eval_shape(lambda w: jax.tree.map(lambda x: jnp.stack([x] * EXPERTS), w), w)
        w = jax.eval_shape(lambda w: w.mT if is_transposed else w, w)
        options["group_sizes"] = jax.ShapeDtypeStruct((EXPERTS,), "int32")
    if c is not None:
        options["c"] = c
    if gated:
        w, options["activation"] = (w, w), lambda gate, up: jax.nn.silu(1.0 * gate) * up
    with pinned(**pin):
        return jax_mma.explain(x, w, target=target, backend="mma", **options).ranking
