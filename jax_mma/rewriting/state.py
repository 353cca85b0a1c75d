"""Carries what a function does to the objects that it was given back to the caller's objects.

A traced function gets copies. An NNX module would otherwise lose its batch statistics, its dropout
keys and its cache.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
from jax.tree_util import GetAttrKey, all_leaves, flatten_one_level_with_keys

from jax_mma.arrays.base import StructuredMatrix

# New values, by the place of their object among `objects_in` a tree, and by attribute.
Changes = dict[tuple[int, str], Any]


def objects_in(tree: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each node that has attributes, with them. A compressed matrix counts as a leaf."""
    if isinstance(tree, StructuredMatrix) or all_leaves([tree]):
        return
    children = list(flatten_one_level_with_keys(tree)[0])
    if attributes := _attributes(children):
        yield tree, attributes
    for _, child in children:
        yield from objects_in(child)


def changes_since(objects: list[tuple[Any, dict[str, Any]]]) -> Changes:
    return {
        (place, name): value
        for place, (node, before) in enumerate(objects)
        for name, value in _attributes(flatten_one_level_with_keys(node)[0]).items()
        if name not in before or _differs(value, before[name])
    }


def apply_changes(tree: Any, changes: Changes) -> None:
    objects = list(objects_in(tree)) if changes else []
    for (place, name), value in changes.items():
        node = objects[place][0]
        # NNX's variables have such a method, and deprecate the attribute.
        getattr(node, f"set_{name}", partial(setattr, node, name))(value)


def _attributes(children: Any) -> dict[str, Any]:
    return {key.name: child for key, child in children if isinstance(key, GetAttrKey)}


def _differs(new: Any, old: Any) -> bool:
    """Flattening may wrap the same leaves anew, which is no change."""
    if new is old:
        return False
    return list(map(id, jax.tree.leaves(new))) != list(map(id, jax.tree.leaves(old)))
