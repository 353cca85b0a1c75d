"""Pruning a model's parameters by path."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, TypeVar

import jax
from tqdm.auto import tqdm

from jax_mma.arrays.base import StructuredMatrix
from jax_mma.arrays.view import Axes
from jax_mma.pruning.methods import sparsegpt
from jax_mma.pruning.report import LayerReport, Report
from jax_mma.pruning.statistics import Statistics

Tree = TypeVar("Tree")
Method = Callable[[jax.Array, Statistics, Any], StructuredMatrix]


def flatten_with_paths(params: Any) -> tuple[list[str], list[Any], Any]:
    """The paths, the leaves and the structure. A compressed matrix is one leaf."""
    with_keys, structure = jax.tree.flatten_with_path(
        params, is_leaf=lambda node: isinstance(node, StructuredMatrix)
    )
    paths = [jax.tree_util.keystr(keys, simple=True, separator=".") for keys, _ in with_keys]
    return paths, [leaf for _, leaf in with_keys], structure


@contextmanager
def naming_layer(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"The layer is {path!r}.")
        raise


def prune_tree(
    params: Tree,
    statistics: Mapping[str, Statistics],
    method: Method = sparsegpt,
    *,
    axis: Axes = -2,
    progress: bool = True,
) -> tuple[Tree, Report]:
    """Prunes the leaves of `params` that `statistics` names, and leaves the others as they are.

    A path joins a leaf's keys with dots, as in "layers.0.mlp.kernel". `method(weight, statistics,
    axis)` is `sparsegpt`, `wanda`, `gptq` or your own; `functools.partial` sets its options.
    """
    paths, leaves, structure = flatten_with_paths(params)
    places = {path: _place_of(path, paths) for path in statistics}

    report = Report()
    for path in tqdm(places, "Pruning", unit="layer", disable=not progress, leave=False):
        weight = leaves[places[path]]
        with naming_layer(path):
            leaves[places[path]] = pruned = method(weight, statistics[path], axis)
            report[path] = LayerReport.of(weight, pruned, statistics[path], axis)
    return jax.tree.unflatten(structure, leaves), report


def _place_of(path: str, paths: list[str]) -> int:
    if paths.count(path) != 1:
        raise ValueError(
            f"There are statistics for {path!r}, but {paths.count(path)} parameters have that "
            f"path. The closest paths are {get_close_matches(str(path), paths, cutoff=0)}."
        )
    return paths.index(path)
