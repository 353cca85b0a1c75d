"""Finds the products of a program, and has each one measured once for all processes."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all
from tqdm import tqdm

from jax_mma.ops.call import problem_of
from jax_mma.ops.spec import Inputs, Spec
from jax_mma.plan.problem import Problem, Unsupported
from jax_mma.runtime.device import Device
from jax_mma.runtime.table import Tuning
from jax_mma.timing import Clock, wall_clock
from jax_mma.tuning.measure import measure


class Recorder(Tuning):
    """An empty table that notes the products lowered under it, as one device gets them.

    It equals no other table, so no cache of JAX's can hide a product from it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._digest = uuid.uuid4().hex
        self.products: dict[tuple[Problem, Device], tuple[Spec, Inputs]] = {}

    def notice(self, spec: Spec, device: Device, inputs: Inputs) -> None:
        if spec.instruction is not None:
            return
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), inputs)
        untuned = replace(spec, tuning=None, pin=None, backend="auto")
        with suppress(Unsupported):
            self.products.setdefault(
                (problem_of(spec, inputs, device.target), device), (untuned, shapes)
            )


def tune(
    f: Callable[..., Any], *args: Any, clock: Clock = wall_clock, progress: bool = True
) -> Tuning:
    """Times each product in `f(*args)` on this device: our candidates, and XLA.

    `f` is traced but not run, so `args` may be the results of `jax.eval_shape`. With several
    processes, all of them call this. The first one measures, and all get its table.
    """
    if not callable(f):
        raise TypeError(f"tune takes a function and its arguments, not {f!r}. Pass `f, x, w`.")
    with Recorder() as recorder:
        lowered = (f if hasattr(f, "lower") else jax.jit(f)).lower(*args)
        if jax.device_count() > 1:
            # On Auto axes, only XLA's partitioner knows the share that one device gets.
            lowered.compile()
    return tune_recorded(recorder, clock=clock, progress=progress)


def tune_recorded(
    recorder: Recorder, *, clock: Clock = wall_clock, progress: bool = True
) -> Tuning:
    def measure_all() -> Tuning:
        products = tqdm(recorder.products.items(), "Tuning", unit="product", disable=not progress)
        # The operands that are timed are our own, so the caller's guards do not concern them.
        with jax.set_mesh(None), jax.transfer_guard("allow"):
            entries = [
                measure(problem, spec, device, shapes, clock)
                for (problem, device), (spec, shapes) in products
            ]
        return Tuning(filter(None, entries))

    if jax.process_count() == 1:
        return measure_all()
    # Hosts whose clocks disagreed would build different programs, whose collectives then hang.
    text = ""
    try:
        if jax.process_index() == 0:
            text = measure_all().to_json()
    finally:
        text = _from_the_first_process(text)
    if not text:
        raise RuntimeError("Tuning failed in process 0. Its own error gives the cause.")
    return Tuning.from_json(text)


def _from_the_first_process(text: str) -> str:
    with jax.set_mesh(None):
        size = int(broadcast_one_to_all(np.int32(len(text))))
        # One more byte keeps the array from being empty. JSON as `to_json` writes it is ASCII.
        padded = np.frombuffer(text.ljust(size + 1).encode(), np.uint8)
        return bytes(np.asarray(broadcast_one_to_all(padded), np.uint8)[:size]).decode()
