"""Prints llvm-mca's share of matrix cycles in the main loop of the default AMD plans."""

import re
import subprocess

from tests.machine_code import machine_code
from tests.test_machine_code import KINDS, plan_for

_TARGETS = ("gfx942", "gfx950")
_KINDS = ("bf16", "f32", "f32 highest", "f64", "int8", "fp8", "fnuz", "int8 weight", "int4 groups")
_ITERATIONS = 20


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


def main() -> None:
    columns = [(target, sparse) for target in _TARGETS for sparse in (False, True)]
    print(
        "| Types |", *(f"{target} {'2:4' if sparse else 'dense'} |" for target, sparse in columns)
    )
    print("|---|" + "--:|" * len(columns))
    for kind in _KINDS:
        plans = [plan_for(target, *KINDS[kind], sparse) for target, sparse in columns]
        shares = [
            matrix_share(machine_code(each.config, each.target).main_loop(), each.target.name)
            for each in plans
        ]
        print(f"| {kind} |", *(f"{share:.0%} |" for share in shares))


if __name__ == "__main__":
    main()
