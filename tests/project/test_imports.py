"""Imports run one way."""

import ast
import re

from tests.support.paths import ROOT

# What each part of the package may import of the rest. The top-level modules may import anything.
BELOW = {
    "isa": set(),
    "settings": set(),
    "compat": set(),
    "plan": {"isa"},
    "arrays": {"plan", "isa"},
    "compiler": {"plan", "isa", "settings"},
    "runtime": {"compiler", "plan", "isa", "settings"},
    "ops": {"compat", "runtime", "compiler", "arrays", "plan", "isa", "settings"},
    "timing": {"compat"},
    "tuning": {"timing", "ops", "runtime", "compiler", "arrays", "plan"},
    "rewriting": {"compat", "ops", "compiler", "arrays"},
    "explanation": {"compat", "ops", "runtime", "plan"},
    "api": {"explanation", "ops", "runtime", "arrays", "isa"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_python_layers():
    for path in (ROOT / "jax_mma").rglob("*.py"):
        part = path.relative_to(ROOT / "jax_mma").parts[0].removesuffix(".py")
        for library, *rest in imports(path):
            assert library != "tests", path
            if library == "jax_mma" and part in BELOW:
                assert rest[0] in BELOW[part] | {part}, path
            if part in ("isa", "plan"):
                assert library not in ("jax", "numpy", "os", "pathlib", "subprocess"), path
            assert part == "compat" or "_src" not in rest, path
        assert part == "settings" or "os.environ" not in path.read_text(encoding="utf-8"), path


def test_the_oracle_does_not_use_the_package():
    assert {library for library, *_ in imports(ROOT / "tests" / "support" / "oracle.py")} == {
        "itertools",
        "ml_dtypes",
        "numpy",
    }


def test_device_layers():
    # What each folder may include of the others. No kernel family depends on another.
    below = {
        "arch": set(),
        "common": {"arch"},
        "sm90": {"arch", "common"},
        "warp_mma": {"arch", "common"},
        "fragment": {"arch", "common", "sm90"},
    }
    for path in (ROOT / "csrc" / "device").rglob("*.cuh"):
        layer = path.relative_to(ROOT / "csrc" / "device").parts[0]
        text = path.read_text(encoding="utf-8")
        for included in re.findall(r'#include "(\w+)/', text):
            assert included in below[layer] | {layer}, path
        assert layer == "arch" or not re.search(r"\basm\b|__builtin_|#include <", text), path


def test_no_test_module_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        for library, *rest in imports(path):
            assert library != "tests" or not any(name.startswith("test_") for name in rest), path
