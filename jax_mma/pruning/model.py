"""Compresses the weights of a model that knows nothing of it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from tqdm.auto import tqdm

from jax_mma.arrays.base import StructuredMatrix, as_array, is_concrete
from jax_mma.arrays.indexing import concatenate
from jax_mma.arrays.placement import shardings
from jax_mma.arrays.view import Axes, Shape
from jax_mma.pruning.passes import Calibration, Matrix
from jax_mma.pruning.report import LayerReport, Report
from jax_mma.pruning.statistics import Statistics, check_finite, gathered
from jax_mma.pruning.tree import Method, Tree, naming_layer
from jax_mma.pruning.uses import Use, find_uses, note_refusals
from jax_mma.pruning.watching import Model
from jax_mma.rewriting.weight import is_wide_float

# No format refuses a matrix for having this many rows and columns.
_HARMLESS_SIZE = 256


def compress_model(
    f: Callable[[Tree, Any], Any],
    params: Tree,
    batches: Iterable[Any],
    method: Method,
    *,
    select: Callable[[str], bool] | None = None,
    memory_budget: float = 2**31,
    progress: bool = True,
) -> tuple[Tree, Report]:
    """Compresses each leaf of `params` that is the weight of a product in `f(params, batch)`.

    Run the result with `jax_mma.rewrite(f)`. A weight that `rewrite` could not keep compressed, or
    whose shape the method refuses, stays dense, and the report says why.

    Args:
      f: Any JAX function that was written for dense arrays, such as a Flax model's `apply`.
      params: Any pytree. It is not changed.
      batches: Data like that which the model will serve. All are held, to be read in each pass.
      method: `method(weight, statistics, axis)` compresses one weight, or one matrix of a stack. It
        is `sparsegpt`, `wanda`, `gptq` or your own; `functools.partial` sets its options.
      select: Whether a path, such as "layers.0.mlp.kernel", may be compressed.
      memory_budget: The bytes of statistics that one pass over the batches may gather. It always
        gathers those of one matrix, which are `4 * K**2`.
      progress: Whether to show progress bars.
    """
    _check_arguments(f, method, select, memory_budget)
    batches = _listed(batches)
    model = Model.of(f, params)
    candidates = [place for place, leaf in model.arrays.items() if _may_be_weight(leaf)]
    selected = [place for place in candidates if select is None or select(model.paths[place])]
    if not selected:
        raise ValueError(_why_nothing_is_selected([model.paths[place] for place in candidates]))

    uses = find_uses(model, selected, batches[0])
    usable = {place: use for place, use in uses.items() if not use.why_dense}
    calibration = Calibration(model, usable, batches, progress)
    results = _Results(model, usable, method)
    for matrix, statistics in tqdm(
        calibration.statistics(memory_budget),
        "Compressing",
        total=len(calibration.matrices),
        unit="matrix",
        disable=not progress,
        leave=False,
    ):
        with naming_layer(model.paths[matrix.place]):
            results.add(matrix, statistics)
    note_refusals(model, results.weights, uses, batches[0])

    report, compressed = Report(), {}
    for place in candidates:
        path = model.paths[place]
        if reason := uses[place].why_dense if place in uses else "`select` leaves it out.":
            report.dense[path] = reason
        else:
            compressed[place], report[path] = results.weights[place], results.reports[place]
    return model.params_with(compressed), report


def _check_arguments(f: Any, method: Any, select: Any, memory_budget: Any) -> None:
    for name, function, example in (
        ("f", f, "`model.apply`"),
        ("method", method, "`pruning.sparsegpt`"),
        ("select", bool if select is None else select, '`lambda path: "mlp" in path`'),
    ):
        if not callable(function):
            raise TypeError(
                f"{name} must be a function such as {example}, not a {type(function).__name__}."
            )
    if not isinstance(memory_budget, int | float | np.number) or not memory_budget > 0:
        raise ValueError(f"memory_budget={memory_budget!r} must be a number of bytes, as is 2**31.")


def _listed(batches: Iterable[Any]) -> list[Any]:
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be a list or an iterator of batches, not a {type(batches).__name__}. "
            "For a single one, pass `[batch]`."
        )
    # A loader may fill one buffer again and again.
    listed = [jax.tree.map(_detached, batch) for batch in batches]
    if not listed:
        raise ValueError("`batches` is empty or used up, but calibration needs at least one.")
    return listed


def _detached(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _may_be_weight(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("compress_model runs the model itself. Call it outside jit, grad and vmap.")
    if not is_concrete(leaf):
        raise ValueError(
            "compress_model runs the model in one process, but a parameter lies on other "
            "processes' devices. Compress it on one host, and `save` the result."
        )
    return not isinstance(leaf, StructuredMatrix) and leaf.ndim >= 2 and is_wide_float(leaf.dtype)


def _why_nothing_is_selected(paths: Sequence[str]) -> str:
    if paths:
        return f"`select` accepts none of the {len(paths)} paths, of which some are {paths[:5]}."
    return (
        "`params` holds no dense float array with two axes or more. Pass the model's weights, as a "
        "pytree of arrays."
    )


class _Results:
    """Compresses matrices one by one, and joins those of a weight once it has them all."""

    def __init__(self, model: Model, uses: Mapping[int, Use], method: Method) -> None:
        self._model, self._uses, self._method = model, uses, method
        self._pieces: defaultdict[int, dict[Shape, Any]] = defaultdict(dict)
        self.weights: dict[int, StructuredMatrix] = {}
        self.reports: dict[int, LayerReport] = {}

    def add(self, matrix: Matrix, statistics: Statistics) -> None:
        place = matrix.place
        use, leaf, pieces = self._uses[place], self._model.leaves[place], self._pieces[place]
        if use.refusal:
            return
        dense = _matrix_of(leaf, matrix.start, use.stack_shape)
        axis = use.contracted[0] if len(use.contracted) == 1 else use.contracted
        check_finite(dense, statistics)
        try:
            piece = self._compressed(dense, statistics, axis)
        except ValueError as error:
            if not self._is_about_the_shape(error, dense.dtype):
                raise
            use.refuse(f"The method refuses it: {error}")
            return
        pieces[matrix.start] = piece, LayerReport.of(dense, piece, statistics, axis)
        if len(pieces) == prod(use.stack_shape):
            parts, reports = zip(*(pieces.pop(start) for start in sorted(pieces)), strict=True)
            whole = _joined(parts, use.stack_shape) if use.stack_axes else parts[0]
            self.weights[place] = _placed_like(leaf, whole)
            self.reports[place] = LayerReport.of_stack(reports, whole)

    def _compressed(self, dense: jax.Array, statistics: Statistics, axis: Axes) -> StructuredMatrix:
        result = self._method(dense, statistics, axis)
        if not isinstance(result, StructuredMatrix):
            raise TypeError(
                f"The method returned a {type(result).__name__}. It must return a sparse or a "
                "quantized matrix, as `jax_mma.prune` and `jax_mma.quantize` do."
            )
        return result

    def _is_about_the_shape(self, error: ValueError, dtype: Any) -> bool:
        """Otherwise the method's options are wrong, and it would refuse every weight."""
        identity = np.eye(_HARMLESS_SIZE, dtype=dtype)
        try:
            self._method(jnp.asarray(identity), Statistics.of(identity), -2)
        except ValueError as other:
            return str(other) != str(error)
        return True


def _matrix_of(weight: Any, start: Shape, stack_shape: Shape) -> jax.Array:
    """It keeps the stack's axes, with one position each."""
    sizes = tuple(size // count for size, count in zip(weight.shape, stack_shape, strict=True))
    if isinstance(weight, np.ndarray):
        return as_array(weight[tuple(map(slice, start, np.add(start, sizes)))])
    return weight if sizes == weight.shape else _sliced(weight, start, sizes)


@partial(jax.jit, static_argnums=2)
def _sliced(weight: jax.Array, start: Shape, sizes: Shape) -> jax.Array:
    return lax.dynamic_slice(gathered(weight), start, sizes)


@partial(jax.jit, static_argnums=1)
def _joined(pieces: Sequence[StructuredMatrix], stack_shape: Shape) -> StructuredMatrix:
    for axis, count in reversed(list(enumerate(stack_shape))):
        if count > 1:
            starts = range(0, len(pieces), count)
            pieces = [concatenate(pieces[start : start + count], axis) for start in starts]
    return pieces[0]


def _placed_like(weight: Any, compressed: StructuredMatrix) -> StructuredMatrix:
    """Where the compressed form cannot be split as the weight was, each device gets all of it."""
    if not isinstance(weight, jax.Array) or not weight.committed:
        return compressed
    sharding = weight.sharding
    if not isinstance(sharding, NamedSharding):
        return jax.device_put(compressed, sharding) if sharding.is_fully_replicated else compressed
    try:
        return jax.device_put(compressed, shardings(compressed, sharding))
    except ValueError:
        return jax.device_put(compressed, sharding.update(spec=jax.P()))
