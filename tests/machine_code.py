"""Compiles a plan with the vendor's compiler, and reads what came out."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import pytest
from cuda.pathfinder import find_nvidia_binary_utility

from jax_mma.compiler import clang, nvrtc
from jax_mma.compiler.render import render


@dataclass(frozen=True)
class MachineCode:
    text: str
    log: str
    spilled_bytes: int

    def main_loop(self):
        """The shortest loop that holds a matrix instruction."""
        loops = [
            self.text[label.end() : branch.end() + label.end()]
            for label in re.finditer(r"^(\.L\w+):.*\n", self.text, re.MULTILINE)
            for branch in re.finditer(
                rf"(BRA.*|s_c?branch\w* ){re.escape(label[1])}\b.*\n", self.text[label.end() :]
            )
        ]
        return min((loop for loop in loops if re.search(r"MMA|v_\w*(mfma|wmma)", loop)), key=len)


def machine_code(config, target):
    source = render(config, target)
    if target.vendor == "amd":
        text = clang.assembly(source, target)
        return MachineCode(
            text, "", int(re.search(r"private_segment_fixed_size:\s+(\d+)", text)[1])
        )
    if target.name == "sm_70" and nvrtc.version() >= (13, 0):
        pytest.skip("sm_70 needs NVRTC 12")
    compiled = nvrtc.compile(source, target)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.binary)
        file.flush()
        text = subprocess.check_output(
            [find_nvidia_binary_utility("nvdisasm"), "-c", file.name], text=True
        )
    return MachineCode(
        text, compiled.log, int(re.search(r"(\d+) bytes stack frame", compiled.log)[1])
    )


def opcode(row):
    """A pattern for the machine instruction of a catalog row."""
    a, b, c = row.a_type, row.b_type, row.c_type
    if row.builtin:
        # Mnemonics gained underscores and block counts with CDNA3, and unit scales drop the
        # "scale".
        stem, _, types = re.match(r"(\w+_\d+x\d+x\d+)(_?)(\w+)", row.builtin).groups()
        types = re.sub("_1k|_w32.*", "", types)
        return rf"v_{stem.replace('_scale', '')}(_\d+b)?_?{types}"
    unit = "I" if a.integer else {8: "Q", 64: "D"}.get(a.bits, "H")
    sparse = r"\.SP" * row.sparse
    both = rf"\.{a.short_name}\.{b.short_name}".upper() if a.bits == 8 else ""
    sums = "" if a.integer or a.bits == 64 else rf"\.{c.short_name.upper()}"
    types = both or {"bf16": r"\.BF16", "tf32": r"\.TF32"}.get(a.short_name, r"(?!\.BF16|\.TF32)")
    if row.family == "wgmma":
        return rf"{unit}GMMA{sparse}\.64x{row.n}x{row.k}{sums}{types}"
    # wmma, and f64 on some targets, become several smaller instructions.
    shape = r"[\dx]+" if row.family == "wmma" or a.bits == 64 else f"{row.m}{row.n}{row.k}"
    return rf"{unit}MMA{sparse}\.{shape}{sums}{types}"
