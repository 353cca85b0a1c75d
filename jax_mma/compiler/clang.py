"""Compiles for AMD GPUs with plain clang, which needs no ROCm headers or libraries."""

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


def options(target: Target) -> tuple[str, ...]:
    return (
        "--target=amdgcn-amd-amdhsa",
        f"-mcpu={target.name}",
        "-mcode-object-version=5",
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
    with tempfile.TemporaryDirectory(prefix="jax_mma_") as folder:
        log = _translate(source, target, Path(folder), "-c", "kernel.o")
        _run(*_tool("ld.lld"), "-shared", "kernel.o", "-o", "kernel.hsaco", folder=Path(folder))
        return Compiled(Path(folder, "kernel.hsaco").read_bytes(), log)


def assembly(source: KernelSource, target: Target) -> str:
    with tempfile.TemporaryDirectory(prefix="jax_mma_") as folder:
        _translate(source, target, Path(folder), "-S", "kernel.s")
        return Path(folder, "kernel.s").read_text(encoding="utf-8")


def _translate(source: KernelSource, target: Target, folder: Path, stage: str, output: str) -> str:
    for name, text in (("kernel.cc", source.main), *source.headers):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return _run(
        *_tool("clang"), *options(target), "-I.", stage, "kernel.cc", "-o", output, folder=folder
    )


def _run(*command: str, folder: Path | None = None) -> str:
    try:
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    except OSError as error:
        raise RuntimeError(f"Cannot run {command[0]}: {error.strerror}. {_REMEDY}") from error
    if finished.returncode:
        raise RuntimeError(f"{command[0]} failed. {_REMEDY}\n{finished.stderr}")
    return finished.stdout + finished.stderr
