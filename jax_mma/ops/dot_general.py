"""The product with the axes, result types and conversions of `lax.dot_general`."""

from functools import partial
from string import ascii_lowercase
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.dtypes import canonicalize_dtype
from jax.sharding import PartitionSpec

from jax_mma.arrays.base import StructuredMatrix
from jax_mma.arrays.convert import saturates
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.view import NeedsExpanding
from jax_mma.arrays.viewed import Viewed
from jax_mma.compat import INLINE_WHILE_TRACING
from jax_mma.ops.arguments import Options
from jax_mma.ops.dtypes import DType, is_inexact, natural_dtype, sum_dtype
from jax_mma.ops.product import multiply
from jax_mma.ops.spec import Inputs, Labels
from jax_mma.ops.views import viewed_product
from jax_mma.plan.problem import Precision


@partial(jax.jit, static_argnums=(2, 3), inline=INLINE_WHILE_TRACING)
def multiply_like_lax(lhs: Any, rhs: Any, numbers: Any, options: Options) -> jax.Array:
    preferred = options.preferred_element_type
    # Libraries such as Qwix replace lax.dot_general while they run, and jit would keep their trace.
    by_lax = partial(lax.dot, dimension_numbers=numbers, preferred_element_type=preferred)
    # lax checks the dimension numbers, and knows its own result type.
    if isinstance(lhs, StructuredMatrix) or isinstance(rhs, StructuredMatrix):
        shapes = [jax.ShapeDtypeStruct(each.shape, jnp.float32) for each in (lhs, rhs)]
        jax.eval_shape(partial(by_lax, preferred_element_type=None), *shapes)
        dtype = natural_dtype(lhs, rhs) if preferred is None else canonicalize_dtype(preferred)
    else:
        shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (lhs, rhs)]
        dtype = jax.eval_shape(by_lax, *shapes).dtype
        if _only_lax_can(lhs, rhs, dtype, options.out_sharding):
            return by_lax(lhs, rhs, precision=options.precision, out_sharding=options.out_sharding)

    operands, labels = Inputs(lhs, rhs), _labels(lhs.ndim, rhs.ndim, numbers)

    unconverted = unconverted_dtype(operands, labels, dtype)
    options = options._replace(preferred_element_type=unconverted)
    if not (getattr(lhs, "fold", None) or getattr(rhs, "fold", None)):
        return multiply(lhs, rhs, labels, {}, options, may_expand=False).astype(dtype)
    try:
        product = viewed_product(Viewed.of(lhs), Viewed.of(rhs), numbers)
    except NeedsExpanding as reason:
        raise ValueError(
            f"Cannot multiply {lhs.shape} by {rhs.shape} along {numbers[0]} as they are stored, "
            f"because {reason}. Compress the weight along exactly its contracted axes."
        ) from None
    return product.run(options).astype(dtype)


def unconverted_dtype(operands: Inputs, labels: Labels, dtype: DType) -> DType:
    """Our own conversions saturate, so such a result comes from the sums by lax's conversion."""
    a, b = operands.a, operands.b
    if not saturates(dtype) or isinstance(a, Quantized) or isinstance(b, Quantized):
        return dtype
    return sum_dtype(a, b, labels.contracted_size(operands), dtype, Precision.DEFAULT)


def _only_lax_can(lhs: jax.Array, rhs: jax.Array, dtype: DType, out_sharding: Any) -> bool:
    """It can put off a sum over devices, and XLA says where floats lose their fractions."""
    shardings = (jax.typeof(lhs).sharding, jax.typeof(rhs).sharding, out_sharding)
    specs = [getattr(each, "spec", each) for each in shardings]
    if any(isinstance(spec, PartitionSpec) and (spec.unreduced or spec.reduced) for spec in specs):
        return True
    return (is_inexact(lhs.dtype) or is_inexact(rhs.dtype)) and not is_inexact(dtype)


def _labels(lhs_ndim: int, rhs_ndim: int, dimension_numbers: Any) -> Labels:
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
    lhs = ascii_lowercase[:lhs_ndim]
    paired = dict(zip((*rhs_contracted, *rhs_batch), (*lhs_contracted, *lhs_batch), strict=True))
    own = ascii_lowercase.upper()
    rhs = "".join(lhs[paired[axis]] if axis in paired else own[axis] for axis in range(rhs_ndim))
    batch = "".join(lhs[axis] for axis in lhs_batch)
    free = "".join(label for label in lhs + rhs if (label in lhs) != (label in rhs))
    return Labels(lhs, rhs, batch + free)
