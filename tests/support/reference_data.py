"""Vendors' files, from the folder that JAX_MMA_REFERENCE_DATA names. Tests skip without it."""

import csv
import gzip
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import pytest

NvidiaLayout = dict[tuple[int, int], tuple[int, int]]
AmdLayout = dict[tuple[int, int, int], tuple[int, int, int]]

# As AMD's tables name them. They do not cover gfx950.
AMD_ARCHITECTURES = {
    "gfx908": "cdna1",
    "gfx90a": "cdna2",
    "gfx942": "cdna3",
    "gfx1200": "rdna4",
    "gfx1201": "rdna4",
}

# Each element's relative error is bounded by the type that the makers' library rounds to.
QUANTIZED_CHECKPOINTS = {
    **dict.fromkeys(["gptq_sym_g128", "gptq_asym_actorder", "gptq_8bit", "awq_gemm"], 2**-11),
    **dict.fromkeys(["ct_w4a16_sym", "ct_w4a16_asym", "ct_w4a16_actorder", "ct_w8a8_int"], 2**-8),
    **dict.fromkeys(["ct_fp8_block", "ct_nvfp4"], 2**-8),
    **dict.fromkeys(["ct_mxfp4", "gpt_oss_mxfp4", "fp8_block_scale_inv"], 0),
    "modelopt_nvfp4": 2**-23,
}


def nvidia_layout(file_stem: str, atom: str, operand: str) -> NvidiaLayout:
    """Maps (thread, value) to (row, column) for one operand of one of CuTe's instructions."""
    return dict(_nvidia_layouts(file_stem)[atom, operand])


def amd_layout(
    arch: str, mnemonic: str, operand: str, *, cbsz: int = 0, abid: int = 0, opsel: int = 0
) -> AmdLayout:
    """Maps (block, row, column) to (lane, first bit, width). Bits count across a lane's registers.

    `arch` is a value of AMD_ARCHITECTURES, and `operand` is A, B, D or K, the sparse index. In a
    sparse A and in K, the four columns of a group all map to the field that the group shares.
    """
    return dict(_amd_tables()[_amd_table_names()[arch, mnemonic, operand, cbsz, abid, opsel]])


def amd_mnemonic(builtin: str, target: str) -> str | None:
    """What clang makes of a builtin, or None if the target lacks it. The prefix is optional."""
    row = amd_builtins().get(builtin.removeprefix("__builtin_amdgcn_"), {})
    outcome = row.get("gfx1201" if target == "gfx1200" else target, "")
    return outcome if outcome.startswith("v_") else None


@cache
def amd_builtins() -> dict[str, dict[str, str]]:
    """By name without the prefix: `returns`, `arguments`, and clang's outcome for each target."""
    rows = _rows("amd/builtins.csv")
    return {row["builtin"].removeprefix("__builtin_amdgcn_"): row for row in rows}


@cache
def _nvidia_layouts(file_stem: str) -> dict[tuple[str, str], NvidiaLayout]:
    layouts: dict[tuple[str, str], NvidiaLayout] = defaultdict(dict)
    for row in _rows(f"nvidia/{file_stem}.csv.gz"):
        place = _integers(row, "thread", "value")
        layouts[row["atom"], row["operand"]][place] = _integers(row, "row", "col")
    return dict(layouts)


@cache
def _amd_table_names() -> dict[tuple[str | int, ...], str]:
    names = {}
    for row in _rows("amd/maps.csv.gz"):
        if row["blgp"] == "0":
            modifiers = _integers(row, "cbsz", "abid", "opsel")
            names[row["arch"], row["instruction"], row["operand"], *modifiers] = row["table"]
    return names


@cache
def _amd_tables() -> dict[str, AmdLayout]:
    tables: dict[str, AmdLayout] = defaultdict(dict)
    for row in _rows("amd/tables.csv.gz"):
        lane, register, bit, width = _integers(row, "lane", "reg", "bit", "width")
        element = _integers(row, "block", "row", "col")
        tables[row["table"]][element] = lane, 32 * register + bit, width
    return dict(tables)


def reference_path(*parts: str) -> Path:
    root = os.environ.get("JAX_MMA_REFERENCE_DATA")
    if not root:
        pytest.skip("JAX_MMA_REFERENCE_DATA does not name the folder with the vendors' files")
    return Path(root, *parts)


def _rows(name: str) -> Iterator[dict[str, str]]:
    path = reference_path("layouts", name)
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        yield from csv.DictReader(file)


def _integers(row: dict[str, str], *columns: str) -> tuple[int, ...]:
    return tuple(int(row[column]) for column in columns)
