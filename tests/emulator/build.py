"""Builds the machine and kernels for the host, into a cache that processes can share."""

import fcntl
import hashlib
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from tests.emulator.instruction import translate
from tests.emulator.processors import PROCESSORS

_HERE = Path(__file__).parent

_COMMON_FLAGS = ("-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-pipe", "-I.")
_MACHINE_FLAGS = (
    *("-O2", "-ftree-vectorize", "-fno-trapping-math", "-march=native"),
    # A fortified longjmp refuses to switch stacks.
    "-U_FORTIFY_SOURCE",
)
_KERNEL_FLAGS = ("-O1", "-fno-strict-aliasing", "-ffp-contract=off", "-Werror=return-type")


class BuildError(Exception):
    """The host's compiler rejected the source."""


@cache
def machine_library() -> Path:
    """The shared library that stands in for libcuda and for libamdhip64."""
    files = _read("machine/*")
    # As one translation unit it parses the standard headers once, and inlines across files.
    main = "".join(f'#include "{name}"\n' for name in files if name.endswith(".cc"))
    return _build(main, files, _MACHINE_FLAGS, libraries=["-ldl"])


def kernel_library(main: str, headers: Mapping[str, str], target: str) -> Path:
    """A kernel's shared object, from the source that a GPU's compiler would get."""
    processor = PROCESSORS[target]
    files = {name: text for name, text in headers.items() if not name.startswith("arch/")}
    if "instruction.cuh" in files:
        files["instruction.cuh"] = translate(files["instruction.cuh"], processor)
    files["machine/processor.h"] = processor.header()
    files |= _read("arch/*.cuh") | _read("machine/instructions.h")
    return _build(main, files, _KERNEL_FLAGS, libraries=[str(machine_library())])


@cache
def _read(pattern: str) -> dict[str, str]:
    paths = sorted(_HERE.glob(pattern))
    return {path.relative_to(_HERE).as_posix(): path.read_text("utf-8") for path in paths}


def _build(
    main: str, headers: Mapping[str, str], flags: Sequence[str], libraries: Sequence[str]
) -> Path:
    command = [*_compiler(), *_COMMON_FLAGS, *flags, "main.cc", *libraries, "-o", "partial.so"]
    files = {"main.cc": main, **headers}
    key = repr((_compiler_identity(), command, sorted(files.items())))
    folder = _cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]
    library = folder / "library.so"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(command, files, folder)
            (folder / "partial.so").rename(library)
    return library


def _compile(command: Sequence[str], files: Mapping[str, str], folder: Path) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise BuildError(f"{shlex.join(command)} failed in {folder}:\n{result.stderr}")


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


@cache
def _compiler_identity() -> list[str]:
    """Its predefined macros, which tell its version and what -march=native means here."""
    command = [*_compiler(), "-march=native", "-dM", "-E", "-xc++", os.devnull]
    return sorted(subprocess.check_output(command, text=True).splitlines())


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jax_mma_emulator"
