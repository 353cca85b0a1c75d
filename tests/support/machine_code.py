"""Compiles a config with the vendor's compiler, and reads what came out."""

import re
import subprocess
import tempfile
from dataclasses import dataclass, replace

import jax
import pytest
from cuda.pathfinder import find_nvidia_binary_utility

import jax_mma
from jax_mma.bench import FORMATS
from jax_mma.compiler import clang, nvrtc
from jax_mma.compiler.binary import spilled_bytes
from jax_mma.compiler.render import render
from jax_mma.isa.target import TARGETS
from jax_mma.runtime.device import Device
from tests.support.wait_states import results_used_too_early

SIZE = 4096


@dataclass(frozen=True)
class MachineCode:
    text: str
    log: str
    spilled_bytes: int

    def main_loop(self):
        """The shortest of the loops that hold the most matrix instructions."""
        loops = [
            self.text[label.end() : branch.end() + label.end()]
            for label in re.finditer(r"^(\.L\w+):.*\n", self.text, re.MULTILINE)
            # clang marks its loops, and also branches back from blocks that it put out of line.
            if "Loop" in label[0] or not label[1].startswith(".LBB")
            for branch in re.finditer(
                rf"(BRA.*|s_c?branch\w* ){re.escape(label[1])}\b.*\n", self.text[label.end() :]
            )
        ]
        return min(loops, key=lambda loop: (-len(re.findall(r"MMA|mfma|wmma", loop)), len(loop)))


def ranking_for(target, tokens_type, weight_type, group, options, sparse):
    """The configs for a product of SIZE cubed."""

    def stored(dense):
        weight = jax_mma.prune(dense) if sparse else dense
        if group or "float6_" in weight_type:
            quantized = jax_mma.quantize(weight, weight_type, group_size=group)
            return quantized if group else quantized.values
        return weight.astype(weight_type)

    def tokens(dense):
        return (
            jax_mma.quantize(dense, tokens_type, axis=-1).values
            if "float6_" in tokens_type
            else dense.astype(tokens_type)
        )

    with jax.enable_x64(weight_type == "float64"):
        matrix = jax.ShapeDtypeStruct((SIZE, SIZE), "float32")
        operands = jax.eval_shape(tokens, matrix), jax.eval_shape(stored, matrix)
        return jax_mma.explain(*operands, target=target, backend="mma", **options).ranking


def ranking_of_format(target, name, sparse):
    """The same for one of the benchmark's formats."""
    chosen = replace(FORMATS[name], sparse=sparse)
    operands = chosen.shapes(SIZE, SIZE, SIZE)
    return jax_mma.explain(*operands, target=target, backend="mma", **chosen.options).ranking


def best_config(ranking):
    return Device(ranking[0].target).compile_best(ranking)[0]


def machine_code(config):
    source, target = render(config), config.target
    if target.vendor == "amd":
        text = clang.assembly(source, target)
        return MachineCode(
            text, "", int(re.search(r"private_segment_fixed_size:\s+(\d+)", text)[1])
        )
    compiled = nvrtc.compile(source, target)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(_as_sm_75(compiled.binary) if target.name == "sm_70" else compiled.binary)
        file.flush()
        command = [find_nvidia_binary_utility("nvdisasm"), "-c", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True)
    return MachineCode(listing.stdout, compiled.log, spilled_bytes(compiled.log))


def _as_sm_75(cubin):
    """CUDA 13's disassembler refuses sm_70, whose encoding sm_75 shares. The ELF flags name it."""
    assert cubin[48] == 70
    return cubin[:48] + bytes([75]) + cubin[49:]


def registers_touched_in_flight(listing):
    """The instructions that use a wgmma's accumulators, or overwrite its inputs, before its wait.

    Assemblers before CUDA 13.3 have been known to emit such code. This follows every branch.
    """
    code, labels = [], {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif parts := re.match(r"\s*/\*\w+\*/\s+(@\S+ )?\s*([A-Z][\w.]*)\s*(.*?)\s*;", line):
            code.append((parts[1], parts[2], [each.strip() for each in parts[3].split(",")]))

    def registers(operand, count=1):
        found = re.search(r"(?<![A-Z])R(\d+)(\.64)?", operand)
        return frozenset(
            range(int(found[1]), int(found[1]) + (2 if found[2] else count)) if found else ()
        )

    # A state is a position and the groups in flight, the last still open: (accumulators, inputs).
    empty = (frozenset(), frozenset())
    offenders, seen, states = set(), set(), [(0, (empty,))]
    while states:
        position, groups = state = states.pop()
        if state in seen or position == len(code):
            continue
        seen.add(state)
        predicate, name, operands = code[position]
        if "GMMA" in name:
            inputs = registers(operands[1], 4) if operands[1].startswith("R") else frozenset()
            if ".SP" in name:
                inputs |= registers([each for each in operands if re.fullmatch(r"R\d+", each)][-1])
            sums = registers(operands[0], int(re.search(r"64x(\d+)", name)[1]) // 2)
            groups = (*groups[-3:-1], (groups[-1][0] | sums, groups[-1][1] | inputs))
            groups += (empty,) * ("gsb0" in operands)
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        elif name == "BRA":
            states.append((labels[re.search(r"\.L\w+", operands[-1])[0]], groups))
        else:
            sums, inputs = (frozenset().union(*each) for each in zip(*groups, strict=True))
            width = (
                4
                if re.search(r"\.128|88\.4$", name)
                else 2
                if re.search(r"\.64|WIDE|CS2R", name)
                else 1
            )
            destination = next(
                (each for each in operands[:2] if not re.fullmatch(r"!?U?P[T\d]", each)), ""
            )
            writes = re.fullmatch(r"R\d+", destination) and "SETP" not in name
            if (writes and registers(destination, width) & (sums | inputs)) or any(
                registers(each) & sums for each in operands
            ):
                offenders.add(f"{name} {', '.join(operands)}")
        if predicate or name not in ("BRA", "EXIT") or len(operands) > 1:
            states.append((position + 1, groups))
    return offenders


def opcode(instruction, target, *, with_scales=False):
    """A pattern for the machine instruction of a catalog instruction."""
    a, b, c = instruction.a_type, instruction.b_type, instruction.c_type
    if instruction.builtin:
        # Mnemonics gained underscores and block counts with CDNA3, and unit scales drop the
        # "scale".
        stem, _, types = re.match(r"(\w+_\d+x\d+x\d+)(_?)(\w+)", instruction.builtin).groups()
        types = re.sub("_1k|_w32.*", "", types)
        stem = stem if with_scales else stem.replace("_scale", "")
        return rf"v_{stem}(_\d+b)?_?{types}"
    unit = "I" if a.integer else {8: "Q", 64: "D"}.get(a.bits, "H")
    sparse = r"\.SP" * instruction.sparse
    both = rf"\.{a.short_name}\.{b.short_name}".upper() if a.bits == 8 else ""
    sums = "" if a.integer or a.bits == 64 else rf"\.{c.short_name.upper()}"
    types = both or {"bf16": r"\.BF16", "tf32": r"\.TF32"}.get(a.short_name, r"(?!\.BF16|\.TF32)")
    if instruction.family == "wgmma":
        return rf"{unit}GMMA{sparse}\.64x{instruction.n}x{instruction.k}{sums}{types}"
    # wmma, and f64 on some targets, become several smaller instructions.
    shape = (
        r"[\dx]+"
        if instruction.family == "wmma" or a.bits == 64
        else f"{instruction.m}{instruction.n}{instruction.k}"
    )
    if shape == "8816" and target.is_nvidia_from(100):
        shape = "16816"  # Blackwell pads it to the next larger shape
    return rf"{unit}MMA{sparse}\.{shape}{sums}{types}"


GPUS = [name for name in TARGETS if name != "cpu"]


def swept(cases, features, quick=lambda *case: False):
    """All cases but the `quick` ones are in the sweep.

    Its fixed share, which CI compiles, has each case that brings a feature not seen before.
    """
    seen = set()
    for case in cases:
        marks = [] if quick(*case) else [pytest.mark.sweep]
        if marks and not seen >= set(features(*case)):
            marks.append(pytest.mark.share)
        seen.update(features(*case))
        name = "-".join(getattr(each, "name", str(each)) for each in case)
        yield pytest.param(*case, marks=marks, id=name)


def check(config):
    code = machine_code(config)
    # C7512 is a lack of registers, which counts as a spill.
    assert not re.search(r"C75(?!12)\d\d", code.log), code.log
    expected = opcode(config.instruction, config.target, with_scales=config.arithmetic.mma_scales)
    assert re.search(expected, code.main_loop())
    assert not results_used_too_early(code.text, config.instruction, config.target)
    return code
