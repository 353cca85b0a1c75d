"""Gathers the statistics of a model's matrices, in as many passes as a memory budget asks for."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jax_mma.pruning.inputs import UNWANTED, Inbox, Inputs, Tap
from jax_mma.pruning.statistics import Statistics
from jax_mma.pruning.uses import Use
from jax_mma.pruning.watching import Model, watched


class Matrix(NamedTuple):
    """The part of the weight at `place` that starts at `start`, and has `k` input channels."""

    place: int
    start: tuple[int, ...]
    k: int


class Calibration:
    def __init__(
        self, model: Model, uses: Mapping[int, Use], batches: Sequence[Any], progress: bool
    ) -> None:
        self._uses, self._batches, self._progress = uses, batches, progress
        self._arrays = {
            place: jnp.asarray(array) if isinstance(array, np.ndarray) else array
            for place, array in model.arrays.items()
        }
        self.matrices = _in_order_of_use(uses)
        self._numbers = {matrix: number for number, matrix in enumerate(self.matrices)}
        self._inbox = inbox = Inbox()

        def run(arrays: dict[int, Any], numbers: dict[int, jax.Array], batch: Any) -> None:
            for place, use in uses.items():
                channels = jnp.arange(use.k).reshape(use.shape_along(use.contracted))
                tap = Tap(inbox, use.contracted, use.k)
                arrays[place] = watched(arrays[place], tap, numbers[place], channels)
            model(arrays, batch)

        self._run = jax.jit(run)

    def statistics(self, budget: float) -> Iterator[tuple[Matrix, Statistics]]:
        """Of every matrix. Matrices that have the same inputs get the same object."""
        remaining = self.matrices
        first_inputs: Mapping[Matrix, Hashable] = {matrix: matrix for matrix in remaining}
        if sum(map(_gram_bytes, remaining)) > budget:
            first_inputs = self._digests(remaining, self._batches[0], only_digests=True)
        while remaining:
            groups = _groups_within(budget, remaining, first_inputs.__getitem__)
            totals = self._one_pass([matrix for group in groups for matrix in group], budget)
            remaining = [matrix for matrix in remaining if matrix not in totals]
            for matrix in list(totals):
                yield matrix, totals.pop(matrix)

    def _one_pass(self, wanted: Sequence[Matrix], budget: float) -> dict[Matrix, Statistics]:
        totals: dict[Matrix, Any] = dict.fromkeys(wanted)
        shown = tqdm(
            self._batches, "Calibrating", unit="batch", disable=not self._progress, leave=False
        )
        for batch in shown:
            digests = self._digests(list(totals), batch)
            histories = {matrix: (id(total), digests[matrix]) for matrix, total in totals.items()}
            # Inputs that were equal may differ in this batch. What no longer fits waits its turn.
            groups = _groups_within(budget, list(totals), histories.__getitem__)
            totals = {matrix: totals[matrix] for group in groups for matrix in group}
            for group in groups:
                inputs = [self._inbox.inputs[digest] for digest in digests[group[0]]]
                new = _statistics_of(inputs, group[0].k)
                total = new if totals[group[0]] is None else totals[group[0]] + new
                totals.update(dict.fromkeys(group, jax.block_until_ready(total)))
        self._inbox.clear()
        return totals

    def _digests(
        self, wanted: Sequence[Matrix], batch: Any, *, only_digests: bool = False
    ) -> dict[Matrix, tuple[bytes, ...]]:
        """Runs the model, which leaves the inputs in the inbox."""
        numbers = {
            place: np.full(use.stack_shape, UNWANTED, np.int32) for place, use in self._uses.items()
        }
        for matrix in wanted:
            numbers[matrix.place][matrix.start] = self._numbers[matrix]
        self._inbox.clear(only_digests=only_digests)
        self._run(self._arrays, numbers, batch)
        jax.effects_barrier()
        # Inputs arrive in any order, but the same order must give the same sums on every run.
        return {each: tuple(sorted(self._inbox.digests[self._numbers[each]])) for each in wanted}


def _in_order_of_use(uses: Mapping[int, Use]) -> list[Matrix]:
    """Neighbours with one stack length are taken for the weights of a loop over layers."""

    def layers(place: int) -> int:
        return next((size for size in uses[place].stack_shape if size > 1), 1)

    def layer_of(matrix: Matrix) -> int:
        along = zip(matrix.start, uses[matrix.place].stack_shape, strict=True)
        return next((position for position, size in along if size > 1), 0)

    ordered = []
    for _, places in groupby(sorted(uses, key=lambda at: uses[at].first_product or 0), layers):
        matrices = [
            Matrix(place, start, uses[place].k)
            for place in places
            for start in np.ndindex(uses[place].stack_shape)
        ]
        ordered += sorted(matrices, key=layer_of)
    return ordered


def _gram_bytes(matrix: Matrix) -> int:
    return 4 * matrix.k**2


def _groups_within(
    budget: float, matrices: Sequence[Matrix], inputs_of: Callable[[Matrix], Hashable]
) -> list[list[Matrix]]:
    """The first groups of matrices with equal inputs whose statistics fit, and at least one."""
    groups: dict[Hashable, list[Matrix]] = {}
    for matrix in matrices:
        groups.setdefault((matrix.k, inputs_of(matrix)), []).append(matrix)
    needed = np.cumsum([_gram_bytes(group[0]) for group in groups.values()])
    return list(groups.values())[: max(1, int(np.sum(needed <= budget)))]


def _statistics_of(inputs: Sequence[Inputs], k: int) -> Statistics:
    """Channels that some inputs lack, as for a slice of a weight along K, count as zero there."""
    count = sum(len(each.tokens) for each in inputs)
    dtype = inputs[0].tokens.dtype if len(inputs) == 1 else np.dtype(np.float32)
    rows = np.zeros((_rounded_up(count), k), dtype)
    start = 0
    for tokens, channels in inputs:
        columns = slice(None) if np.array_equal(channels, np.arange(k)) else channels
        rows[start : start + len(tokens), columns] = tokens
        start += len(tokens)
    tokens_per_channel = sum(each.tokens.size for each in inputs) // k
    return Statistics(Statistics.of(rows).gram, jnp.int32(tokens_per_channel))


def _rounded_up(count: int) -> int:
    """To two significant bits, so that experts' ever-changing counts need few compilations."""
    step = 1 << max(count.bit_length() - 2, 0)
    return -(-count // step) * step
