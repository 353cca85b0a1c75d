"""Prints llvm-mca's share of matrix cycles in the main loop of the default AMD plans.

Arguments name the rows to print. Without any it prints them all.
"""

import re
import subprocess
import sys
from typing import Any

from tests.support.machine_code import best_config, machine_code, ranking_for, ranking_of_format

_TARGETS = ("gfx942", "gfx950")
_ITERATIONS = 20

_BOTH = ("bfloat16", "float16", "float32", "float64", "int8", "uint8", "int4")
_BOTH += ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_BOTH += ("float6_e2m3fn", "float4_e2m1fn")
_WEIGHTS = ("int8", "float8_e4m3fn", "int4", "float4_e2m1fn")

# The tokens' type, the weight's type, the group size, and options.
_Kind = tuple[str, str, int | None, dict[str, Any]]
_KINDS: dict[str, _Kind] = {
    **{each: (each, each, None, {}) for each in _BOTH},
    "float32, highest": ("float32", "float32", None, {"precision": "highest"}),
    **{f"bfloat16 by {each}": ("bfloat16", each, None, {}) for each in _WEIGHTS},
    "float16 by int4, groups of 128": ("float16", "int4", 128, {}),
    "bfloat16 by float4_e2m1fn, groups of 32": ("bfloat16", "float4_e2m1fn", 32, {}),
}
# These are formats of the benchmark, with bf16 tokens.
_FORMATS = {"MXFP4": "dense_mxfp4_weight", "NVFP4": "dense_nvfp4_weight"}


def matrix_share(loop: str, target: str) -> float:
    command = [
        "llvm-mca",
        "-mtriple=amdgcn-amd-amdhsa",
        f"-mcpu={target}",
        f"-iterations={_ITERATIONS}",
    ]
    report = subprocess.run(command, input=loop, capture_output=True, text=True, check=True).stdout
    [total] = re.findall(r"Total Cycles:\s+(\d+)", report)
    # Each instruction's line has its micro-operations, its latency and its reciprocal throughput.
    busy = re.findall(r"^ *\d+ +\d+ +([\d.]+) .*v_s?mfma", report, re.MULTILINE)
    return sum(map(float, busy)) * _ITERATIONS / int(total)


def _cell(target: str, name: str, sparse: bool) -> str:
    """In bold where the instruction takes both operands as they are."""
    if name in _FORMATS:
        config = best_config(ranking_of_format(target, _FORMATS[name], sparse))
    else:
        config = best_config(ranking_for(target, *_KINDS[name], sparse))
    instruction, loop = config.instruction, machine_code(config).main_loop()
    work = config.arithmetic.products * config.tile_m * config.tile_n * config.iteration_k
    expected = work // (config.warps * instruction.m * instruction.n * instruction.k)
    assert len(re.findall(r"v_s?mfma", loop)) == expected, "this is not the whole main loop"
    native = {instruction.a_type.stored, instruction.b_type.stored} == {
        config.problem.a.type,
        config.problem.b.type,
    }
    share = f"{matrix_share(loop, target):.0%}"
    return f"**{share}**" if native else share


def main() -> None:
    columns = [(target, sparse) for target in _TARGETS for sparse in (False, True)]
    print(
        "| Types |", *(f"{target} {'2:4' if sparse else 'dense'} |" for target, sparse in columns)
    )
    print("|---|" + "--:|" * len(columns))
    for name in sys.argv[1:] or [*_KINDS, *_FORMATS]:
        print(f"| {name} |", *(f"{_cell(target, name, sparse)} |" for target, sparse in columns))


if __name__ == "__main__":
    main()
