"""`jax-mma check`: runs every kernel of the device against float64, and reports."""

import argparse
import textwrap
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jax_mma import fragment
from jax_mma.api import explain, matmul
from jax_mma.arrays.sparse import compress
from jax_mma.bench import FORMATS, Format
from jax_mma.cli.info import describe_environment, rows_of
from jax_mma.fragment.operand import Operand, operands_of, set_modifier
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.ops.proof import random_pattern
from jax_mma.runtime.device import current_device
from jax_mma.testing import assert_matmul_close

Array = np.ndarray[Any, Any]
# Raises if the result is wrong. It may return a remark on what ran.
Check = Callable[[], str | None]

# Several tiles with ragged edges, and several stages along the depth.
_TOKENS, _OUTPUTS, _DEPTH = 72, 160, 384
_FEW_TOKENS = 3
# Sums then stay below 256, which even a bf16 accumulator holds exactly.
_NONZERO_TOKENS = 0.08
_MOST_MESSAGE_CHARACTERS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "only",
        nargs="*",
        metavar="WORD",
        help="run only the checks whose names have all of these words, such as `fragment smfmac`",
    )


def run(arguments: argparse.Namespace) -> int:
    target = current_device().target
    every_check = _checks(target)
    names = [name for name in every_check if all(word in name for word in arguments.only)]
    if not names:
        raise ValueError(
            f"No check on {target} has {' and '.join(arguments.only)} in its name. Use words from "
            f"names like {next(iter(every_check))!r}, or none."
        )
    failures: dict[str, list[str]] = defaultdict(list)
    for number, name in enumerate(names, 1):
        # Beforehand, so that a kernel that kills the process has been named.
        print(f"[{number}/{len(names)}] {name} ... ", end="", flush=True)
        try:
            remark = every_check[name]()
        except Exception as error:  # whatever stops one kernel, the others are still of interest
            message = f"{type(error).__name__}: {error}"
            failures[textwrap.shorten(message, _MOST_MESSAGE_CHARACTERS)].append(name)
            print("FAILED")
        else:
            print(f"ok ({remark})" if remark else "ok")
    print(f"\n{_report(failures, len(names), len(every_check))}")
    return 1 if failures else 0


def _report(failures: dict[str, list[str]], ran: int, total: int) -> str:
    """Checks that failed alike, as for want of a compiler, share their message."""
    failed = sum(map(len, failures.values()))
    left_out = f", {total - ran} not selected" if ran < total else ""
    lines = [describe_environment(), "", f"{ran - failed} passed, {failed} failed{left_out}"]
    for message, names in failures.items():
        lines += ["", *(f"FAILED {name}" for name in names), f"  {message}"]
    heading = "Report:"
    if failures:
        heading = (
            'Please paste this report into a bug. Until then, backend="xla" avoids our kernels.'
        )
    return "\n".join([heading, "```text", *lines, "```"])


def _checks(target: Target) -> dict[str, Check]:
    # Fragments first: they are the smallest, and tell a wrong lane map from a wrong kernel.
    rows = rows_of(target)
    return {
        **{f"fragment {row.name}": partial(_check_fragment, row) for row in rows},
        **{f"matmul {row.name}": partial(_check_pinned, row) for row in rows},
        **{
            f"format {name}, {tokens} tokens": partial(_check_format, each, tokens)
            for name, each in FORMATS.items()
            for tokens in (_FEW_TOKENS, _TOKENS)
        },
    }


def _check_fragment(row: Instruction) -> None:
    """One instruction, for each index set and for each block that a kernel broadcasts."""
    random = np.random.default_rng(0)
    a_operand, b_operand, c_operand = operands_of(row)
    b, c = (_integers(random, each, each.shape) for each in (b_operand, c_operand))
    with jax.enable_x64(row.c_type.bits == 64):
        others = fragment.load(b, row, "B"), fragment.load(c, row, "C")

        def require_product(
            a: Array, first: fragment.Fragment, *index: Any, **options: Any
        ) -> None:
            result = fragment.store(fragment.mma(first, *others, *index, **options))
            _require_exact(result, _wide(a) @ _wide(b) + _wide(c), options)

        if row.sparse:
            a = _two_of_four(random, _integers(random, a_operand, (row.m, row.index_sets * row.k)))
            sparse = compress(a, axis=-1)
            index = fragment.load_index(sparse, row, sets=row.index_sets)
            for number, part in enumerate(np.split(a, row.index_sets, axis=1)):
                kept = fragment.load(sparse, row, "A", (0, number * row.k))
                require_product(part, kept, index, **{set_modifier(row): number})
            return
        a = _integers(random, a_operand, a_operand.shape)
        require_product(a, fragment.load(a, row, "A"))
        if row.family == "mfma" and row.blocks > 1:
            cbsz = row.blocks.bit_length() - 1
            for block in range(row.blocks):
                require_product(a[block], fragment.load(a, row, "A"), cbsz=cbsz, abid=block)


def _check_pinned(row: Instruction) -> None:
    random = np.random.default_rng(0)
    a_operand, b_operand, _ = operands_of(row)
    tokens = _integers(random, b_operand, (_TOKENS, _DEPTH))
    tokens[random.random(tokens.shape) > _NONZERO_TOKENS] = 0
    weight = _integers(random, a_operand, (_OUTPUTS, _DEPTH))
    weight = _two_of_four(random, weight) if row.sparse else weight
    with jax.enable_x64(row.c_type.bits == 64):
        result = matmul(
            tokens,
            compress(weight, axis=-1) if row.sparse else weight,
            transpose_b=True,
            instruction=row.name,
            precision="ANY_F8_ANY_F8_F32_FAST_ACCUM" if row.short_sums else "default",
        )
    _require_exact(result, _wide(tokens) @ _wide(weight).T, {})


def _check_format(chosen: Format, token_count: int) -> str:
    tokens = chosen.random_tokens(token_count, _DEPTH)
    weight = chosen.random_weight(_OUTPUTS, _DEPTH)
    # Insist on our kernel if there is one, since "auto" may leave so small a product to XLA.
    try:
        explanation = explain(tokens, weight, backend="mma", **chosen.options)
    except ValueError:
        explanation = explain(tokens, weight, **chosen.options)
    result = matmul(tokens, weight, backend=explanation.backend, **chosen.options)
    assert_matmul_close(result, tokens, weight, **chosen.options)
    return explanation.instruction or ("XLA" if explanation.backend == "xla" else "CPU kernel")


def _integers(random: np.random.Generator, operand: Operand, shape: tuple[int, ...]) -> Array:
    """Values that every type holds."""
    least = 0 if operand.dtype == np.uint8 else -2
    return random.integers(least, 3, shape).astype(np.float32).astype(operand.dtype)


def _two_of_four(random: np.random.Generator, matrix: Array) -> Array:
    return np.where(random_pattern(random, matrix.shape), matrix, np.zeros((), matrix.dtype))


def _wide(array: Any) -> Array:
    return np.asarray(array).astype(np.float64)


def _require_exact(result: jax.Array, exact: Array, options: dict[str, int]) -> None:
    actual = _wide(result)
    wrong = np.argwhere(actual != exact)
    if len(wrong):
        first = tuple(wrong[0].tolist())
        context = "".join(f", {name}={value}" for name, value in options.items())
        raise AssertionError(
            f"{len(wrong)} of {exact.size} elements are wrong{context}. The first, at "
            f"{list(first)}, is {actual[first]:g} and should be {exact[first]:g}."
        )
