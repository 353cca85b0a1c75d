"""Pruning a model's parameters by path."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, TypeVar

import jax
import numpy as np
from tqdm.auto import tqdm

from jax_mma.arrays.base import StructuredMatrix
from jax_mma.pruning.methods import sparsegpt
from jax_mma.pruning.statistics import Statistics, output_error

Tree = TypeVar("Tree")
Method = Callable[[jax.Array, Statistics, int], StructuredMatrix]


@dataclass(frozen=True)
class LayerReport:
    """`tokens` is the fewest that any matrix of a stack saw, and `error` is `output_error`."""

    tokens: int
    error: float
    bytes_before: int
    bytes_after: int


class Report(dict[str, LayerReport]):
    """What pruning did to each layer, by path. It prints as a table."""

    def __str__(self) -> str:
        width = max(map(len, ["layer", *self]))
        lines = [f"{'layer':{width}}     tokens   error    bytes before     bytes after"]
        lines += [
            f"{path:{width}} {layer.tokens:10,} {layer.error:7.1%} {layer.bytes_before:15,} "
            f"{layer.bytes_after:15,}"
            for path, layer in self.items()
        ]
        before = sum(layer.bytes_before for layer in self.values())
        after = sum(layer.bytes_after for layer in self.values())
        return "\n".join([*lines, f"{'total':{width + 19}} {before:15,} {after:15,}"])


def prune_tree(
    params: Tree,
    statistics: Mapping[str, Statistics],
    method: Method = sparsegpt,
    *,
    axis: int = -2,
    progress: bool = True,
) -> tuple[Tree, Report]:
    """Prunes the leaves of `params` that `statistics` names, and leaves the others as they are.

    A path joins a leaf's keys with dots, as in "layers.0.mlp.kernel". `method(weight, statistics,
    axis)` is `sparsegpt`, `wanda` or your own; `functools.partial` sets its options.
    """
    with_keys, structure = jax.tree.flatten_with_path(
        params, is_leaf=lambda node: isinstance(node, StructuredMatrix)
    )
    paths = [jax.tree_util.keystr(keys, simple=True, separator=".") for keys, _ in with_keys]
    leaves = [leaf for _, leaf in with_keys]
    places = {path: _place_of(path, paths) for path in statistics}

    report = Report()
    for path in tqdm(places, "Pruning", unit="layer", disable=not progress, leave=False):
        try:
            leaves[places[path]], report[path] = _prune_layer(
                leaves[places[path]], statistics[path], method, axis
            )
        except Exception as error:
            error.add_note(f"The layer is {path!r}.")
            raise
    return jax.tree.unflatten(structure, leaves), report


def _place_of(path: str, paths: list[str]) -> int:
    if paths.count(path) != 1:
        raise ValueError(
            f"There are statistics for {path!r}, but {paths.count(path)} parameters have that "
            f"path. The closest paths are {get_close_matches(str(path), paths, cutoff=0)}."
        )
    return paths.index(path)


def _prune_layer(
    weight: Any, statistics: Statistics, method: Method, axis: int
) -> tuple[StructuredMatrix, LayerReport]:
    pruned = method(weight, statistics, axis)
    error, tokens = jax.device_get(
        (output_error(weight, pruned, statistics, axis), statistics.tokens)
    )
    return pruned, LayerReport(int(np.min(tokens)), float(error), weight.nbytes, pruned.nbytes)
