"""What compressing did to each layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan
from typing import Any

import jax
import numpy as np

from jax_mma.arrays.base import Operand
from jax_mma.arrays.view import Axes, folding
from jax_mma.pruning.statistics import Statistics, check_finite, comparable, estimated_error


@dataclass(frozen=True)
class LayerReport:
    """`error` estimates `output_error`. A stack has its fewest tokens and its largest error."""

    tokens: int
    error: float
    bytes_before: int
    bytes_after: int

    @staticmethod
    def of(weight: Operand, pruned: Operand, statistics: Statistics, axis: Axes) -> "LayerReport":
        weight, pruned = comparable(weight, pruned, statistics, axis)
        estimate = estimated_error(weight, pruned, statistics.gram, folding(weight.shape, axis))
        error, tokens = jax.device_get((estimate, statistics.tokens))
        if isnan(error):
            for each in (weight, pruned):
                check_finite(each, statistics)
        return LayerReport(int(np.min(tokens)), float(error), weight.nbytes, pruned.nbytes)

    @staticmethod
    def of_stack(matrices: Sequence["LayerReport"], compressed: Operand) -> "LayerReport":
        return LayerReport(
            tokens=min(each.tokens for each in matrices),
            error=max(each.error for each in matrices),
            bytes_before=sum(each.bytes_before for each in matrices),
            bytes_after=compressed.nbytes,
        )


class Report(dict[str, LayerReport]):
    """The compressed layers by path, and in `dense` why others are not. It prints as a table."""

    def __init__(self, *layers: Any) -> None:
        super().__init__(*layers)
        self.dense: dict[str, str] = {}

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
        lines.append(f"{'total':{width + 19}} {before:15,} {after:15,}")
        lines += [f"{path} stays dense. {reason}" for path, reason in self.dense.items()]
        return "\n".join(lines)
