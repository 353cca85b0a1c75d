"""What a kernel family gives the planner: a class whose instances are its candidates."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod
from statistics import fmean
from typing import Any, ClassVar, Self

from jax_mma.isa.dtypes import F32, NumberType
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.plan.arithmetic import Arithmetic
from jax_mma.plan.launch import Launch, Parameter, Pointer
from jax_mma.plan.problem import (
    GroupScales,
    Layout,
    Operand,
    Problem,
    Ragged,
    Unsupported,
    ceil_div,
)

# The members of a kernel's C++ struct Config. compiler/render.py says how each value is declared.
Members = dict[str, Any]

# Coordinates are signed 32-bit numbers, and to TMA a row of f32 blocks counts as four words.
MAX_SIZE = 2**28
MAX_SCALES = 2**32 - 1
# A plan cannot know the groups' sizes, and expects them to spread so about their mean.
_GROUP_SIZE_SPREAD = (0.5, 0.75, 1, 1.25, 1.5)


@dataclass(frozen=True, kw_only=True)
class Config(ABC):
    """One way to run a problem on one family's kernel."""

    family: ClassVar[str]
    # Whether NaN in the padding of a sparse operand's last block would reach the result.
    reads_padding: ClassVar[bool] = True
    # Whether a 4-bit A may have an unused nibble after each run of an odd length.
    reads_gaps: ClassVar[bool] = False
    problem: Problem
    target: Target

    @classmethod
    @abstractmethod
    def candidates(
        cls, problem: Problem, target: Target, instructions: Sequence[Instruction], *, pinned: bool
    ) -> Iterator[tuple[float, Self]]:
        """Legal configs that use one of `instructions`, each after the cost by which it ranks.

        There are none if the family has nothing to do with the target or the instructions. It
        raises Unsupported if it cannot take this problem. For a caller who has `pinned` something,
        it also offers what it would never choose.
        """

    @property
    @abstractmethod
    def a(self) -> Operand:
        """A as the kernel reads it. Where the problem's A differs, XLA makes a copy."""

    @property
    @abstractmethod
    def b(self) -> Operand:
        """B as the kernel reads it."""

    @property
    @abstractmethod
    def summary(self) -> dict[str, str]:
        """The lines that `explain` prints."""

    @property
    def choices(self) -> dict[str, Any]:
        """What tells this candidate from the others. A pin names some of these."""
        return {"family": self.family, "swap_ab": self.problem.swap_ab}

    @property
    def kernel_problem(self) -> Problem:
        """The kernel's share of the problem. XLA applies any epilogue that this lacks."""
        return self.problem

    @property
    def splits_gate(self) -> bool:
        """Whether each of a gate's weights gets a call of its own, and XLA applies the epilogue."""
        return False

    @property
    def partial_outputs(self) -> int:
        """How many outputs the kernel writes, for XLA to add up."""
        return 1

    @property
    def xla_is_faster_because(self) -> str | None:
        return None


@dataclass(frozen=True, kw_only=True)
class GpuConfig(Config):
    """Each CTA computes tiles of tile_m by tile_n outputs, tile_k elements of K to a stage.

    A cluster computes cluster_m by cluster_n tiles at once, and K is divided among split_k CTAs.
    Those three are launch arguments. Everything else is compiled in.
    """

    kernel: ClassVar[str]  # the C++ class template

    arithmetic: Arithmetic
    instruction: Instruction
    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1

    @property
    @abstractmethod
    def cycles(self) -> float:
        """The cost model's time."""

    @property
    @abstractmethod
    def includes(self) -> list[str]:
        """The kernel's files in csrc/device."""

    @abstractmethod
    def members(self) -> Members:
        """The family's own members of the C++ Config."""

    @abstractmethod
    def launch(self) -> Launch:
        """It names the buffers of `kernel_buffers`, and output."""

    @property
    def instruction_options(self) -> dict[str, bool]:
        """Where the instruction has several spellings, these pick one."""
        return {}

    @property
    def iteration_k(self) -> int:
        """How far one iteration of the main loop advances along K."""
        return self.tile_k

    @property
    def choices(self) -> dict[str, Any]:
        names = ("tile_m", "tile_n", "tile_k", "cluster_m", "cluster_n", "split_k")
        return super().choices | {name: getattr(self, name) for name in names}

    @property
    def accumulator_type(self) -> NumberType:
        return self.problem.sum_type if self.arithmetic.promotes else self.instruction.c_type

    @property
    def k_iterations(self) -> int:
        return ceil_div(self.problem.k, self.iteration_k)

    @property
    def cluster_ctas(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def cluster_grid(self) -> tuple[int, int]:
        """How many cluster tiles cover one output matrix, along M and along N.

        Along a ragged N, it is the most that any sizes of the groups need.
        """
        problem, width = self.problem, self.tile_n * self.cluster_n
        groups = min(problem.batch_size, problem.n) if problem.ragged is Ragged.N else 1
        along_n = groups + (problem.n - groups) // width
        return ceil_div(problem.m, self.tile_m * self.cluster_m), along_n

    @property
    def cluster_tiles(self) -> int:
        along_m, along_n = self.cluster_grid
        return self.problem.output_matrices * along_m * along_n

    @property
    def expected_cluster_tiles(self) -> int:
        """How many of the cluster tiles have work, which along a ragged N is an estimate."""
        if self.problem.ragged is not Ragged.N:
            return self.cluster_tiles
        columns = self.problem.busy_groups * self._steps_in_group(self.tile_n * self.cluster_n)
        along_m, most_columns = self.cluster_grid
        return along_m * min(round(columns), most_columns)

    @property
    def expected_k_iterations(self) -> int:
        """The iterations of one tile, which along a ragged K are an estimate."""
        if self.problem.ragged is not Ragged.K:
            return self.k_iterations
        return round(self._steps_in_group(self.iteration_k))

    def _steps_in_group(self, step: int) -> float:
        return fmean(ceil(each * self.problem.mean_group / step) for each in _GROUP_SIZE_SPREAD)

    @property
    def values_m(self) -> int:
        """The rows of A's values, of which a sparse A's metadata may have more."""
        return self.problem.m if self.a.pads_only_metadata else self.a.mn

    @property
    def folds_terms(self) -> bool:
        """Whether the powers of two of A's scales in the epilogue act in the main loop already.

        The codes take them over if they can. Otherwise A's group scales do, before they meet
        B's values or scales, which may be huge.
        """
        promotes_by_both = self.problem.b.scales and self.arithmetic.promotes
        through_groups = promotes_by_both or self.arithmetic.scales_codes
        return self.arithmetic.folds_powers or bool(through_groups and self.problem.a.scale_terms)

    def common_members(self) -> Members:
        return {
            "kTileM": self.tile_m,
            "kTileN": self.tile_n,
            "kTileK": self.tile_k,
            "kRagged": self.problem.ragged,
            "kPromotes": self.arithmetic.promotes,
            "kScalesCodes": self.arithmetic.scales_codes,
            "kMaxOrder": self.arithmetic.max_order,
            "kFoldsTerms": self.folds_terms,
            "AScales": _scale_members(self.a, folds_powers=self.arithmetic.folds_powers),
            "BScales": _scale_members(self.b),
            "Accumulator": self.accumulator_type.cpp,
        }

    def scale_parameters(self) -> dict[str, Parameter]:
        """The last members of every kernel's Parameters."""
        a, b = self.problem.a, self.problem.b
        return {
            "a_scales": _scale_array(a),
            "b_scales": _scale_array(b, "b_"),
            "up_scales": _scale_array(a if a.is_paired else replace(a, scales=None), "up_"),
        }

    def group_parameter(self) -> Parameter:
        """The GroupArray that a kernel's TileScheduler takes."""
        problem = self.problem
        return {
            "sizes": Pointer("group_sizes" if problem.ragged else None),
            "first_number": Pointer("group_numbers" if problem.ragged else None),
            "listed": problem.listed_groups,
            "at_hand": problem.batch_size,
            "tokens": problem.tokens,
        }

    def common_parameters(self, raster_width: int) -> dict[str, Parameter]:
        """The members that every kernel's Parameters has, in a row."""
        problem = self.kernel_problem

        def batch_map(strides: Sequence[int]) -> Parameter:
            axes = reversed(list(zip(problem.batch, strides, strict=True)))
            return {"axes": [{"extent": extent, "stride": stride} for extent, stride in axes]}

        terms: list[Parameter] = [
            {"data": Pointer(f"term{index}"), "batch": batch_map(term.batch_strides)}
            for index, term in enumerate(problem.terms)
        ]
        unused_term: Parameter = {
            "data": Pointer(None),
            "batch": batch_map([0] * len(problem.batch)),
        }
        along_m, along_n = self.cluster_grid
        width = min(along_n, raster_width)
        return {
            "terms": terms or [unused_term],  # C++ has no empty arrays.
            "a_batch": batch_map(problem.a.batch_strides),
            "b_batch": batch_map(problem.b.batch_strides),
            "schedule": {
                "m": problem.m,
                "n": problem.n,
                "k_iterations": self.k_iterations,
                "cluster_m": self.cluster_m,
                "cluster_n": self.cluster_n,
                "split_k": self.split_k,
                "cluster_tiles_m": along_m,
                "cluster_tiles_n": along_n,
                "cluster_tiles": self.cluster_tiles,
                "raster_width": width,
                "by_cluster": divisor(self.cluster_ctas),
                "by_splits": divisor(self.split_k),
                "by_matrix": divisor(along_m * along_n),
                "by_raster": divisor(along_m * width),
                "by_width": divisor(width),
                "by_last_width": divisor(along_n % width or width),
            },
        }


def check_sizes(problem: Problem) -> None:
    """Raises Unsupported if the GPU kernels' 32-bit indices cannot reach everything."""
    if max(problem.m, problem.n, problem.k, problem.batch_size) > MAX_SIZE:
        raise Unsupported(f"the kernel takes no size above {MAX_SIZE}")
    if problem.ragged is Ragged.N and not problem.output_m_major:
        raise Unsupported("the kernel writes the results of a group's tokens only as rows")
    for operand in (problem.a, problem.b):
        if operand.scales and prod(operand.scales.shape(operand)) > MAX_SCALES:
            raise Unsupported(f"the kernel takes no more than {MAX_SCALES} scales for one matrix")


def divisor(value: int) -> dict[str, Parameter]:
    """A Divisor of csrc/device/common/schedule.cuh, by Granlund and Montgomery's method."""
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": 2**32 * (2**shift - value) // value + 1, "shift": shift}


def overlapped(*limits: float, exposed: float) -> float:
    """The time of kinds of work that run together. A share of the lesser ones stays `exposed`."""
    longest, *others = sorted(limits, reverse=True)
    return longest + exposed * sum(others)


def _scale_members(operand: Operand, *, folds_powers: bool = False) -> Members:
    return {
        "Element": (operand.scales.type if operand.scales else F32).cpp,
        "kGroupSize": operand.group_size,
        "kZeroPointBits": operand.type.bits if operand.has_zero_points else 0,
        "kFoldsPowers": folds_powers,
    }


def _scale_array(operand: Operand, prefix: str = "") -> Parameter:
    """The names of the operand's buffers begin with `prefix`."""
    scales = operand.scales or GroupScales(F32, operand.k, Layout.K_MAJOR)
    rows, groups = scales.shape(operand)
    k_major = scales.layout is Layout.K_MAJOR
    return {
        "data": Pointer(f"{prefix}scales" if operand.scales else None),
        "zero_points": Pointer(f"{prefix}zero_points" if scales.has_zero_points else None),
        "size": rows * groups,
        "row_stride": groups if k_major else 1,
        "group_stride": 1 if k_major else rows,
        "group_rows": divisor(scales.group_rows),
        "rows": operand.mn,
        "k": operand.k,
    }
