"""2:4-sparse matrices: two values of every four along the contracted axis, and their positions."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_mma.arrays.base import (
    LeafAxes,
    StructuredMatrix,
    as_array,
    bits_of,
    check_integers,
    exportable,
    is_concrete,
    other_axis,
    reshape_axes,
)
from jax_mma.arrays.blocked import BlockedMatrix, blocked_fields, pad_k, stored_blocks
from jax_mma.arrays.view import Axes, Folding, folding

_GROUPS_PER_WORD = 4
# The hardware's index is first + 4 * second, and 0 is illegal. Stored XOR this, 0 means positions 0
# and 1, so that padding, zero fill and `zeros_like` are all legal.
INDEX_FLIP = 4

# The lower and the higher kept position of each group, as [..., group, row].
Positions = tuple[jax.Array, jax.Array]

# The index arrays that are known to be legal, by their id, so that each is read only once.
_legal_indices: WeakValueDictionary[int, Any] = WeakValueDictionary()


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SparseMatrix(BlockedMatrix):
    """A stack of matrices that are 2:4-sparse along `axis`. `prune` and `compress` make one.

    To train one, take gradients of `values` and put them back with `with_values`.
    """

    # These are uint16 words, as [..., k / 16, row].
    indices: jax.Array

    k_per_value: ClassVar[int] = 2
    leaf_fields: ClassVar[dict[str, str]] = {"values": "blocks", "indices": "indices"}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integers("indices", self.indices)

    @property
    def sparse_axes(self) -> int | tuple[int, ...]:
        """The `axis` that made it, counted from the end. `self.axis` is that of what is stored."""
        if self.fold is None:
            return self.axis
        last = enumerate(self.fold, -len(self.fold))
        axes = tuple(axis for axis, (stored, _, _) in last if stored == self.axis)
        return axes[0] if len(axes) == 1 else axes

    def checked(self) -> Self:
        if id(self.indices) in _legal_indices or not is_concrete(self.indices):
            return self
        self.check_leaves()
        if not self.has_legal_indices():
            raise ValueError(
                "The sparse matrix's indices are no 2:4 pattern, as after arithmetic on every leaf "
                "of a tree. Calculate with `.values`, and put the result back with `with_values`."
            )
        _legal_indices[id(self.indices)] = self.indices
        return self

    @jax.jit
    def expanded(self) -> jax.Array:
        kept = self.stored_values()
        kept = reshape_axes(kept, -2, -1, kept.shape[-2] // 2, 2)
        first, second = (position[..., None, :] for position in self.kept_positions())
        place = _column(np.arange(4), kept.ndim)
        others = jnp.where(second == place, kept[..., 1:, :], jnp.zeros((), kept.dtype))
        groups = jnp.where(first == place, kept[..., :1, :], others)
        dense = reshape_axes(groups, -3, -1, self.stored_shape[self.axis])
        return dense if self.axis == -2 else dense.mT

    @jax.jit
    def mask(self) -> jax.Array:
        """True at the kept positions."""
        kept = jnp.ones_like(self.stored_values(), bool)
        return assemble(kept, self.kept_positions(), bool, self.axis).folded(self.fold).todense()

    @partial(jax.jit, static_argnames="dtype")
    def astype(self, dtype: DTypeLike) -> "SparseMatrix":
        stored = assemble(self.stored_values(), self.kept_positions(), dtype, self.axis)
        return stored.folded(self.fold)

    def with_values(self, values: jax.Array) -> Self:
        """The same pattern with other values, in the shape and order of `self.values`."""
        is_six_bit = bits_of(self.dtype) == 6
        shape = self.blocks.shape if is_six_bit else (*self.blocks.shape[:-1], self.block_length)
        if jnp.shape(values) != shape:
            raise ValueError(
                f"The new values have shape {jnp.shape(values)}, not that of `.values`, "
                f"{shape}. To keep the pattern of a dense matrix, use `with_dense`."
            )
        values = as_array(values)
        fields = {"blocks": values} if is_six_bit else stored_blocks(values, values.dtype)
        return replace(self, **fields)

    def with_dense(self, dense: ArrayLike, dtype: DTypeLike | None = None) -> "SparseMatrix":
        """The same pattern with the values that `dense` has there, as `dtype` if given."""
        dense = as_array(dense)
        if dense.shape != self.shape:
            raise ValueError(f"Expected a matrix of shape {self.shape}, but got {dense.shape}.")
        return self._with_dense(dense, dense.dtype if dtype is None else dtype)

    @partial(jax.jit, static_argnames="dtype")
    def _with_dense(self, dense: jax.Array, dtype: DTypeLike) -> "SparseMatrix":
        groups = _groups(dense if self.fold is None else self.view.stored(dense), self.axis)
        return _keep(groups, self.kept_positions(), dtype, self.axis).folded(self.fold)

    @jax.jit
    def kept_positions(self) -> Positions:
        """The places, 0 to 3, that each pair of `stored_values` has in its group."""
        shifts = _column(np.arange(0, 16, 4), self.indices.ndim + 1)
        nibbles = ((self.indices[..., None, :] >> shifts) & 15) ^ INDEX_FLIP
        nibbles = reshape_axes(nibbles, -3, -1, nibbles.shape[-3] * _GROUPS_PER_WORD)
        nibbles = nibbles[..., : self.stored_shape[self.axis] // 4, :]
        return nibbles & 3, nibbles >> 2

    def has_legal_indices(self) -> bool:
        """Whether each group's first position is below its second. It reads the indices."""
        nibbles = np.uint16(0x1111)
        words = jax.device_get(self.indices) ^ (INDEX_FLIP * nibbles)
        first, second = words & (3 * nibbles), (words >> 2) & (3 * nibbles)
        # In each nibble, second - first + 3 is from 0 to 6, and has the bit 4 if second is greater.
        return bool(np.all((second + 3 * nibbles - first) & (4 * nibbles) == 4 * nibbles))

    def leaf_axes(self) -> list[LeafAxes]:
        [values] = super().leaf_axes()
        return [values, values[:-1]]

    def check_leaves(self) -> None:
        """Refuses indices that a tree-wide cast or a mismatched slice has changed."""
        *batch, blocks, rows, _ = self.blocks.shape
        shape = (*batch, blocks * self.block_length // (2 * _GROUPS_PER_WORD), rows)
        if self.indices.dtype != jnp.uint16 or self.indices.shape != shape:
            raise ValueError(
                f"The sparse matrix's indices are {self.indices.dtype}{list(self.indices.shape)}, "
                f"but its values need uint16{list(shape)}. Change a SparseMatrix only through "
                "`astype` and `with_values`."
            )

    def __repr__(self) -> str:
        # The leaves may be other things than arrays, such as shardings.
        if not hasattr(self.blocks, "shape"):
            return f"SparseMatrix(values={self.blocks!r}, indices={self.indices!r})"
        return f"SparseMatrix(shape={self.shape}, dtype={self.dtype}, axis={self.sparse_axes})"


def prune(dense: ArrayLike, axis: Axes = -2, *, scores: ArrayLike | None = None) -> SparseMatrix:
    """Keeps the best two of every four elements along `axis`, the one that a product contracts.

    A tuple of axes counts as the one axis that a reshape would make of them. The best have the
    highest `scores`, or else the largest magnitudes. Ties go to the lower index, and NaN ranks
    highest, so that it is never hidden.
    """
    if dtype := _six_bit_dtype(dense):
        return prune(dense.astype(jnp.bfloat16), axis, scores=scores).astype(dtype)  # type: ignore[union-attr]
    dense, folded = _checked(dense, axis)
    if scores is not None:
        scores = as_array(scores)
        if scores.shape != dense.shape or jnp.iscomplexobj(scores):
            raise ValueError(
                f"scores must be real and have the matrix's shape {dense.shape}, but they are "
                f"{scores.dtype} of shape {scores.shape}."
            )
    return _prune(dense, scores, folded)


def compress(masked: ArrayLike, axis: Axes = -2) -> SparseMatrix:
    """Stores, without loss, a matrix with at most two non-zeros in every four along `axis`."""
    if isinstance(masked, jax.core.Tracer):
        raise ValueError(
            "compress cannot check that a traced array is 2:4. Call it outside jit, or use "
            "jax_mma.prune, which gives the same result for a matrix that is 2:4."
        )
    if dtype := _six_bit_dtype(masked):
        return compress(masked.astype(jnp.bfloat16), axis).astype(dtype)  # type: ignore[union-attr]
    # In this mode a concrete array can be checked inside jit too.
    with jax.ensure_compile_time_eval():
        masked, folded = _checked(masked, axis)
        # The mode also puts our own constants on the device one by one.
        with jax.transfer_guard("allow"):
            if _is_too_dense(folded.matrices(masked), folded.axis):
                raise ValueError(_describe_first_bad_group(masked, axis, folded))
            return _prune(masked, None, folded)


def _six_bit_dtype(dense: Any) -> str | None:
    """JAX cannot compute on such arrays, but bf16 holds their values."""
    is_array = isinstance(dense, np.ndarray | jax.Array)
    return dense.dtype.name if is_array and bits_of(dense.dtype) == 6 else None


def _checked(dense: ArrayLike, axis: Axes) -> tuple[jax.Array, Folding]:
    if isinstance(dense, SparseMatrix):
        raise TypeError("The matrix is sparse already. To prune it anew, pass its `.todense()`.")
    if isinstance(dense, StructuredMatrix):
        raise TypeError("The matrix is quantized. Prune first, and then quantize the result.")
    dense = as_array(dense)
    if dense.ndim < 2:
        raise ValueError(
            f"A sparse matrix needs two axes, but the shape is {dense.shape}. Add one."
        )
    folded = folding(dense.shape, axis)
    if folded.k % 4:
        raise ValueError(
            f"The sparse axis {axis} of shape {dense.shape} must be a multiple of 4. Pad it with "
            "zeros, in both operands."
        )
    return dense, folded


@partial(jax.jit, static_argnums=2)
def _prune(dense: jax.Array, scores: jax.Array | None, folded: Folding) -> SparseMatrix:
    (dense, scores), axis = jax.tree.map(folded.matrices, (dense, scores)), folded.axis
    ranked, keys_of = (dense, _magnitude_keys) if scores is None else (scores, _score_keys)
    # The matrix is sliced first, or XLA would store the keys of the whole matrix.
    key = [keys_of(_groups(ranked, axis)[..., place, :]) for place in range(4)]

    def is_kept(place: int) -> jax.Array:
        better = [key[i] >= key[place] if i < place else key[i] > key[place] for i in range(4)]
        return sum(each.astype(jnp.uint8) for each in better) < jnp.uint8(2)

    kept = [is_kept(place) for place in range(4)]
    first = jnp.where(kept[0], 0, jnp.where(kept[1], 1, 2)).astype(jnp.uint16)
    second = jnp.where(kept[3], 3, jnp.where(kept[2], 2, 1)).astype(jnp.uint16)
    return _keep(_groups(dense, axis), (first, second), dense.dtype, axis).folded(folded.fold)


def _float_bits(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sign and magnitude as integers, because some backends compare subnormal floats as zero."""
    array = lax.stop_gradient(array if bits_of(array.dtype) >= 16 else array.astype(jnp.float32))
    integer = np.iinfo(f"int{bits_of(array.dtype)}")
    bits = lax.bitcast_convert_type(array, integer.dtype)
    is_nan = jnp.isnan(array)
    return (bits < 0) & ~is_nan, jnp.where(is_nan, integer.max, bits & integer.max)


def _magnitude_keys(array: jax.Array) -> jax.Array:
    """Integers that order as the magnitudes do, and are 0 for zero alone."""
    if jnp.issubdtype(array.dtype, jnp.inexact):
        return _float_bits(jnp.abs(array) if jnp.iscomplexobj(array) else array)[1]
    if bits_of(array.dtype) < 32:
        return jnp.abs(array.astype(jnp.int32))
    # The magnitude of the most negative integer fits only the unsigned type.
    return lax.bitcast_convert_type(jnp.abs(array), f"uint{bits_of(array.dtype)}")


def _score_keys(scores: jax.Array) -> jax.Array:
    if not jnp.issubdtype(scores.dtype, jnp.floating):
        return scores.astype(jnp.int32) if bits_of(scores.dtype) < 32 else scores
    negative, magnitude = _float_bits(scores)
    return jnp.where(negative, -magnitude, magnitude)


def _column(numbers: Any, ndim: int) -> Any:
    """As uint16, along the last but one of `ndim` axes."""
    return numbers.astype(np.uint16).reshape(*[1] * (ndim - 2), -1, 1)


def _groups(dense: jax.Array, axis: int) -> jax.Array:
    """As [..., group, 4, row]."""
    dense = dense if axis == -2 else dense.mT
    return reshape_axes(dense, -2, -1, dense.shape[-2] // 4, 4)


def _keep(groups: jax.Array, positions: Positions, dtype: DTypeLike, axis: int) -> SparseMatrix:
    def pick(position: jax.Array, lowest: int) -> jax.Array:
        low, middle, high = (groups[..., lowest + i, :] for i in range(3))
        return jnp.where(position == lowest, low, jnp.where(position == lowest + 1, middle, high))

    kept = jnp.stack([pick(positions[0], 0), pick(positions[1], 1)], axis=-2)
    return assemble(reshape_axes(kept, -3, -1, 2 * kept.shape[-3]), positions, dtype, axis)


def assemble(kept: jax.Array, positions: Positions, dtype: DTypeLike, axis: int) -> SparseMatrix:
    """The matrix with these `stored_values` and `kept_positions`, which are not checked."""
    fields = blocked_fields(kept, dtype, SparseMatrix.k_per_value)
    nibbles = pad_k((positions[0] | positions[1] << 2) ^ INDEX_FLIP, fields["padding"] // 4)
    nibbles = reshape_axes(nibbles, -2, -1, nibbles.shape[-2] // _GROUPS_PER_WORD, _GROUPS_PER_WORD)
    # This is no reduction, which XLA would not fuse with the rest.
    words = [nibbles[..., group, :] << 4 * group for group in range(_GROUPS_PER_WORD)]
    return SparseMatrix(indices=words[0] | words[1] | words[2] | words[3], axis=axis, **fields)


def _nonzeros(masked: jax.Array, axis: int) -> jax.Array:
    """In each group, in the order of the matrix's own axes."""
    counts = _groups(_magnitude_keys(masked) != 0, axis).astype(jnp.uint8).sum(-2, jnp.uint8)
    return counts if axis == -2 else counts.mT


@partial(jax.jit, static_argnums=1)
def _is_too_dense(masked: jax.Array, axis: int) -> jax.Array:
    return jnp.any(_nonzeros(masked, axis) > 2)


def _describe_first_bad_group(masked: jax.Array, given: Axes, folded: Folding) -> str:
    matrices, axis = folded.matrices(masked), folded.axis
    counts = np.asarray(_nonzeros(matrices, axis))
    group = np.unravel_index(np.argmax(counts > 2), counts.shape)
    place = [str(index) for index in group]
    place[axis] = f"{4 * group[axis]}:{4 * group[axis] + 4}"
    seen_as = f"as matrices of shape {matrices.shape}, " if folded.fold else ""
    problem = (
        f"The matrix is not 2:4 along axis {given if folded.fold else axis}: {seen_as}group "
        f"[{', '.join(place)}] has {counts[group]} non-zeros."
    )
    other = other_axis(axis)
    if not folded.fold and masked.shape[other] % 4 == 0 and not _is_too_dense(masked, other):
        return f"{problem} It is 2:4 along the other axis: pass axis={other}."
    return f"{problem} jax_mma.prune would drop the smallest ones."
