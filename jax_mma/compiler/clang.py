"""Compiles for AMD GPUs with plain clang, which needs no ROCm headers or libraries."""

import re
import subprocess
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from jax_mma import settings
from jax_mma.compiler.source import Compiled, KernelSource
from jax_mma.isa.target import Target

_REMEDY = (
    'Install the `rocm` extra or `pip install "ziglang==0.17.*"`, set JAX_MMA_CLANG to a clang 22 '
    'that has ld.lld beside it, or pass backend="xla".'
)


# The MFMAs that can take 16 passes: the scaled 32x32x64, and the 32x32 forms with two blocks.
_LONGEST_MFMA = re.compile(r"^\s*v_mfma\w*_32x32x(64|\d+_2b)_.*\n", re.MULTILINE)


def _tool(name: str) -> tuple[str, ...]:
    """The command for "clang" or "ld.lld"."""
    if clang := settings.clang():
        return (str(clang if name == "clang" else clang.with_name(name)),)
    package = find_spec("ziglang")
    if package is None or package.origin is None:
        raise RuntimeError(
            f"jax_mma compiles AMD kernels with clang, which was not found. {_REMEDY}"
        )
    return (str(Path(package.origin).with_name("zig")), name)


def version(target: Target) -> str:
    return _version_of(_tool("clang"))


@cache
def _version_of(clang: tuple[str, ...]) -> str:
    return _run(*clang, "--version").splitlines()[0]


def _machine_options(target: Target) -> tuple[str, ...]:
    return ("--target=amdgcn-amd-amdhsa", f"-mcpu={target.name}", "-mcode-object-version=5")


def options(target: Target) -> tuple[str, ...]:
    return (
        *_machine_options(target),
        "-nogpulib",
        "-nostdinc",
        "-std=c++20",
        "-O3",
        "-fno-math-errno",
        # Packing f32 arithmetic into pairs gains nothing beside matrix instructions.
        "-fno-slp-vectorize",
        "-Rpass-analysis=kernel-resource-usage",
    )


def compile(source: KernelSource, target: Target) -> Compiled:
    text, log = _translate(source, target)
    with tempfile.TemporaryDirectory(prefix="jax_mma_") as name:
        folder = Path(name)
        (folder / "kernel.s").write_text(text, encoding="utf-8")
        _run(*_tool("clang"), *_machine_options(target), "-c", "kernel.s", folder=folder)
        _run(*_tool("ld.lld"), "-shared", "kernel.o", "-o", "kernel.hsaco", folder=folder)
        return Compiled((folder / "kernel.hsaco").read_bytes(), log)


def assembly(source: KernelSource, target: Target) -> str:
    """The very text that `compile` assembles."""
    return _translate(source, target)[0]


def _translate(source: KernelSource, target: Target) -> tuple[str, str]:
    """The assembly, and the compiler's log."""
    with tempfile.TemporaryDirectory(prefix="jax_mma_") as name:
        folder = Path(name)
        for path, text in (("kernel.cc", source.main), *source.headers):
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
        log = _run(*_tool("clang"), *options(target), "-I.", "-S", "kernel.cc", folder=folder)
        text = (folder / "kernel.s").read_text(encoding="utf-8")
    return _with_missing_wait_states(text, target), log


def _with_missing_wait_states(text: str, target: Target) -> str:
    """On gfx950 the result of a 16-pass MFMA needs 20 wait states, but clang 22 looks back only 19.

    So it adds none where exactly 19 lie before a use. One more directly after each such MFMA lies
    on every path, and passes while the matrix unit is busy. It goes into the assembly because the
    compiler would count a builtin's, and might move inline assembly away from the MFMA.
    """
    return _LONGEST_MFMA.sub(r"\g<0>\ts_nop 0\n", text) if target.name == "gfx950" else text


def _run(*command: str, folder: Path | None = None) -> str:
    try:
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    except OSError as error:
        raise RuntimeError(f"Cannot run {command[0]}: {error.strerror}. {_REMEDY}") from error
    if finished.returncode:
        raise RuntimeError(f"{command[0]} failed. {_REMEDY}\n{finished.stderr}")
    return finished.stdout + finished.stderr
