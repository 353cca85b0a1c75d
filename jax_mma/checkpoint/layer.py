"""The tensors of one compressed layer, and the steps that the formats' readers share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_mma.arrays.nibbles import Nibbles
from jax_mma.arrays.quantized import Quantized
from jax_mma.arrays.sparse import SparseMatrix
from jax_mma.checkpoint import matrices, packing
from jax_mma.checkpoint.config import UNSUPPORTED
from jax_mma.checkpoint.container import DType, Shape, StoredTensor
from jax_mma.checkpoint.packing import BYTE
from jax_mma.plan.problem import ceil_div

WORD = np.dtype(np.int32)
FP4 = np.dtype("float4_e2m1fn")
E4M3 = np.dtype("float8_e4m3fn")
E8M0 = np.dtype("float8_e8m0fnu")
FP8_TYPES = tuple(np.dtype(f"float8_{each}") for each in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"))
FLOAT_TYPES = tuple(np.dtype(each) for each in ("float32", "bfloat16", "float16"))

FETCH_THE_REST = "Fetch every shard and the index, and check that the config belongs to them."

MAIN_PARTS = ("qweight", "weight_packed", "compressed", "weight", "blocks")
# What `Layer.values` reads.
VALUE_PARTS = ("weight", "_weight_mask", "compressed", "bitmask", "shape")


def holds_codes(dtype: DType) -> bool:
    """Whether a weight of this type means nothing without a scale."""
    return dtype.kind in "iu" or dtype in FP8_TYPES


def main_part(parts: Collection[str]) -> str:
    """The part that holds the values, or any part if they are missing."""
    return next((part for part in MAIN_PARTS if part in parts), min(parts))


@dataclass(frozen=True)
class Layer:
    """The tensors that make up `P.weight`, by the part of their names after `P.`."""

    prefix: str  # with its separator, or empty
    parts: Mapping[str, StoredTensor]

    @property
    def name(self) -> str:
        return self.prefix[:-1]

    @property
    def main(self) -> StoredTensor:
        return self.parts[main_part(self.parts)]

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    def __getitem__(self, part: str) -> StoredTensor:
        if part not in self.parts:
            raise self.main.error(
                f"needs the tensor {self.prefix + part!r}, which is missing. {FETCH_THE_REST}"
            )
        return self.parts[part]

    def allow(self, format_name: str, *parts: str) -> None:
        """Refuses any other part, because to pass over it could change the weight's meaning."""
        for part in sorted(self.parts.keys() - parts):
            raise self[part].error(
                f"has no place in {format_name}. Either the config belongs to other files, or this "
                f"variant {UNSUPPORTED}"
            )

    def matrix(self, part: str, *dtypes: DType) -> StoredTensor:
        tensor = self[part]
        check_type(tensor, *dtypes)
        if len(tensor.shape) != 2:
            raise tensor.error(f"has shape {tensor.shape}. A layer of that rank {UNSUPPORTED}")
        return tensor

    def values(self) -> NDArray[Any] | SparseMatrix:
        """The weight as it is stored, whole, under a mask or with a bitmask."""
        if "compressed" in self or "bitmask" in self:
            kept, bitmask, shape = self["compressed"], self["bitmask"], self.sizes("shape")
            if "weight" in self or "_weight_mask" in self:
                other = self.prefix + "weight"
                raise kept.error(f"and {other!r} both hold the same weight. Remove one.")
            return matrices.read_sparse(kept, bitmask, kept.dtype, shape)
        if "_weight_mask" in self:
            return matrices.read_masked(self["weight"], self["_weight_mask"])
        return self["weight"].read()

    def codes(self, *dtypes: DType) -> NDArray[Any] | SparseMatrix:
        """As `values`, for a matrix of one of these types."""
        self.matrix("compressed" if "compressed" in self else "weight", *dtypes)
        return self.values()

    def fp4_codes(self, part: str, dtype: DType = BYTE) -> NDArray[Any] | Nibbles:
        pairs = self.matrix(part, dtype)
        return packing.unpack(pairs.read(), FP4, (pairs.shape[0], 2 * pairs.shape[1]))

    def sizes(self, part: str) -> tuple[int, int]:
        sizes = self[part].read().ravel()
        if sizes.dtype.kind not in "iu" or len(sizes) != 2 or sizes.min() < 0:
            raise self[part].error(
                f"must hold a matrix's two sizes, but holds {sizes}. The file is damaged."
            )
        return int(sizes[0]), int(sizes[1])

    def scale(self, part: str, shape: Shape, block: Shape, *dtypes: DType) -> NDArray[Any]:
        """One scale for each `block` of a matrix. Bytes are e8m0, if `dtypes` admits them."""
        tensor = self[part]
        check_type(tensor, *dtypes)
        scale = read_per_block(tensor, shape, block)
        return scale.view(E8M0) if scale.dtype == BYTE else scale

    def global_scale(self, part: str) -> NDArray[np.float32]:
        scale = self.scale(part, (1, 1), (1, 1), *FLOAT_TYPES).reshape(()).astype(np.float32)
        if not np.isfinite(scale) or scale < 0:
            raise self[part].error(f"is {scale}, which is no scale. Quantize the layer again.")
        return scale

    def column_order(self, part: str, k: int, group_size: int) -> NDArray[np.int32] | None:
        """The order of columns that makes each group contiguous, or None if they already are."""
        tensor = self[part]
        tensor.expect(WORD, (k,), f"the layer has {k} inputs")
        groups, contiguous = tensor.read(), np.arange(k) // min(group_size, max(k, 1))
        if np.array_equal(groups, contiguous):
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], contiguous):
            raise tensor.error(
                f"does not put {group_size} columns in each group, as the config's group_size "
                "says. Check that the config belongs to this file."
            )
        return order


def check_type(tensor: StoredTensor, *dtypes: DType) -> None:
    if tensor.dtype not in dtypes:
        raise tensor.error(
            f"is {tensor.dtype}, but the config's format stores it as "
            f"{' or '.join(map(str, dtypes))}. Check that the config belongs to this file."
        )


def read_per_block(tensor: StoredTensor, shape: Shape, block: Shape) -> NDArray[Any]:
    """Reads it as [blocks of rows, blocks of columns]. A file may omit trailing sizes of 1."""
    grid = tuple(map(ceil_div, shape, block))
    if (*tensor.shape, 1, 1)[: max(len(tensor.shape), 2)] != grid:
        raise tensor.error(
            f"has shape {tensor.shape}, but a weight of shape {shape} in blocks of {block} needs "
            f"{grid}. Check that the config belongs to this file."
        )
    return tensor.read().reshape(grid)


def tensor_or_channel_block(scale: StoredTensor, shape: Shape) -> Shape:
    """The block of a scale for the whole matrix or for each row, which its shape tells apart."""
    n, k = (max(size, 1) for size in shape)
    return (n, k) if set(scale.shape) <= {1} else (1, k)


def scaled(
    codes: Any, scale: NDArray[Any], block: Shape, order: NDArray[Any] | None = None, **others: Any
) -> Quantized:
    """`order` is what `Layer.column_order` gave."""
    if order is not None:
        codes, others["permutation"] = packing.take_columns(codes, order), order[None]
    if scale.size == 1 and others.get("zero_point") is None:
        return matrices.quantized(codes, scale=scale.reshape(()), **others)
    return matrices.quantized(codes, block, scale=scale, **others)


def affine(
    data: NDArray[Any],
    bits: int,
    k: int,
    scale: NDArray[Any],
    block: Shape,
    zero_point: NDArray[np.uint8] | None,
    order: NDArray[np.int32] | None = None,
) -> Quantized:
    """Makes a matrix from rows of `k` packed unsigned codes, which it overwrites.

    Without a zero point they are centred. They then become signed, which multiplies fastest.
    """
    if zero_point is None:
        data.view(BYTE)[...] ^= 0x88 if bits == 4 else 0x80
        codes = packing.unpack(data, np.dtype(f"int{bits}"), (len(data), k))
        return scaled(codes, scale, block, order)
    codes = packing.unpack(data, np.dtype(f"uint{bits}"), (len(data), k))
    return scaled(codes, scale, block, order, zero_point=zero_point.view(codes.dtype))


def unless_centred(
    tensor: StoredTensor, zero_point: NDArray[Any], centre: int, is_symmetric: bool | None
) -> NDArray[Any] | None:
    """The zero points that `tensor` held, or None if all are those of a symmetric layer."""
    if (zero_point == centre).all():
        return None
    if is_symmetric:
        raise tensor.error(
            "holds asymmetric zero points, but the config says that the layer is symmetric. Check "
            "that the config, and the format that it names, belong to this file."
        )
    return zero_point
