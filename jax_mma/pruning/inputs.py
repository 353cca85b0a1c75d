"""Brings to the host what chosen matrices are multiplied with, from anywhere in a compiled model.

A weight carries two marks, the number of each matrix and that of each input channel. Loops,
indexing and shard_map slice them with the values, so a product knows which part it has got.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jax_mma.pruning.statistics import gathered
from jax_mma.pruning.watching import Meeting

# It marks a matrix or a channel whose inputs are not wanted now.
UNWANTED = -1


class Inputs(NamedTuple):
    """Tokens as [token, channel], and which of a matrix's input channels those are."""

    tokens: NDArray[Any]
    channels: NDArray[Any]

    def digest(self) -> bytes:
        digest = sha256(f"{self.tokens.dtype}{self.tokens.shape}".encode())
        for array in self:
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
        return digest.digest()


class Inbox:
    """Receives one batch's inputs. Equal ones are held once, and count once for each matrix.

    So it does not matter how many devices or products use a matrix on the same tokens.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self, *, only_digests: bool = False) -> None:
        self.digests: defaultdict[int, set[bytes]] = defaultdict(set)
        self.inputs: dict[bytes, Inputs] = {}
        self._only_digests = only_digests

    def put(self, matrix: int, inputs: Inputs) -> None:
        if not inputs.tokens.size:
            return
        digest = inputs.digest()
        self.digests[matrix].add(digest)
        if not self._only_digests:
            self.inputs.setdefault(digest, inputs)


@dataclass(frozen=True)
class Tap:
    """An Observer. Those of weights that are alike compare equal, so their layers share a trace."""

    inbox: Inbox
    channel_axes: tuple[int, ...]
    k: int

    def multiplied(self, meeting: Meeting) -> None:
        own, theirs = meeting.weight_labels, meeting.partner_labels
        labels = [own[axis] for axis in self.channel_axes if -axis <= len(own)]
        along_k = [label for label in labels if label in theirs]
        (matrices, channels), partner = meeting.weight.marks, meeting.partner
        if along_k and prod(channels.shape[own.index(label)] for label in along_k) < self.k:
            axes = own.index(along_k[0]), theirs.index(along_k[0])
            channels, partner = _with_other_shards(channels, partner, *axes)
        arrays = matrices, channels, partner
        if meeting.groups is None:
            _send(partial(self._deliver, own, theirs, along_k), *arrays)
        else:
            deliver = partial(self._deliver, own[1:], theirs, along_k)
            bounds = meeting.groups.bounds(len(meeting.partner))
            _send(partial(_for_each_group, deliver), *arrays, bounds)

    def looked_up(self) -> None:
        """A lookup has no inputs."""

    def expanded_for(self, operation: str, reason: str | None) -> None:
        """Nor has anything else."""

    def _deliver(self, own: str, theirs: str, along_k: list[str], *arrays: Any) -> None:
        matrices, channels, partner = map(np.asarray, arrays)
        batch = [label for label in own if label in theirs and label not in along_k]
        tokens = _as_three_axes(partner, theirs, batch, along_k)
        sizes = dict(zip(theirs, partner.shape, strict=True))
        shape = np.broadcast_shapes(
            matrices.shape, channels.shape, tuple(sizes.get(label, 1) for label in own)
        )
        matrices, channels = (
            _as_three_axes(np.broadcast_to(mark, shape), own, batch, along_k)
            for mark in (matrices, channels)
        )
        # A matrix can stand at several places of a batch, as when each token picks its expert.
        places: defaultdict[tuple[int, bytes], set[int]] = defaultdict(set)
        for place, column in np.argwhere(matrices[..., 0] != UNWANTED):
            places[int(matrices[place, column, 0]), channels[place, column].tobytes()].add(place)
        for (matrix, which), found in places.items():
            rows = tokens[sorted(found)].reshape(-1, tokens.shape[-1])
            numbers = np.frombuffer(which, channels.dtype)
            if (is_wanted := numbers != UNWANTED).all():
                self.inbox.put(matrix, Inputs(rows, numbers))
            else:
                self.inbox.put(matrix, Inputs(rows[:, is_wanted], numbers[is_wanted]))


def _with_other_shards(
    channels: jax.Array, tokens: jax.Array, channel_axis: int, token_axis: int
) -> tuple[jax.Array, jax.Array]:
    """Where shard_map has split K, this joins each token's channels from all the devices.

    A mesh axis along which the channels are the same holds other tokens, or copies. What comes from
    there is marked as unwanted.
    """
    for name in jax.sharding.get_abstract_mesh().manual_axes:
        peers = lax.all_gather(channels, name)
        is_own = lax.broadcasted_iota(np.int32, peers.shape, 0) == lax.axis_index(name)
        peers = jnp.where(is_own | (peers != channels[None]).any(), peers, UNWANTED)
        channels = jnp.concatenate(list(peers), channel_axis)
        tokens = lax.all_gather(tokens, name, axis=token_axis, tiled=True)
    return channels, tokens


def _for_each_group(deliver: Callable[..., None], *arrays: Any) -> None:
    matrices, channels, tokens, bounds = map(np.asarray, arrays)
    for group, (start, stop) in enumerate(pairwise(bounds)):
        deliver(matrices[group], channels[group], tokens[start:stop])


def _send(deliver: Callable[..., None], matrices: jax.Array, *others: Any) -> None:
    """The choice is made on the device, so that one compiled program serves every pass."""

    def send() -> None:
        jax.debug.callback(deliver, *map(_whole, (matrices, *others)))

    lax.cond((matrices != UNWANTED).any(), send, lambda: None)


def _whole(array: jax.Array) -> jax.Array:
    """A callback runs on one device. XLA prints a warning if it has to gather the shards itself."""
    sharding = jax.typeof(array).sharding
    if sharding.mesh.auto_axes and not sharding.mesh.explicit_axes:
        return lax.with_sharding_constraint(array, sharding.update(spec=jax.P()))
    return gathered(array)


def _as_three_axes(
    array: NDArray[Any], labels: str, first: Sequence[str], last: Sequence[str]
) -> NDArray[Any]:
    middle = [label for label in labels if label not in (*first, *last)]
    groups = [[labels.index(label) for label in group] for group in (first, middle, last)]
    shape = [prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose([axis for group in groups for axis in group]).reshape(shape)
