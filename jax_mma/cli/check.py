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
from jax_mma.cli.info import describe_environment, instructions_of
from jax_mma.fragment.operand import Operand, operands_of, set_modifier
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import Target
from jax_mma.ops.proof import random_pattern
from jax_mma.runtime.device import current_device
from jax_mma.testing import assert_matmul_close

Array = np.ndarray[Any, Any]
# A check raises if the result is wrong. It may return a remark on what ran.
Check = Callable[[], str | None]

# These sizes give several tiles with ragged edges, and several stages along K.
_TOKENS, _OUTPUTS, _K = 72, 160, 384
_FEW_TOKENS = 3
# With so few non-zero tokens, sums stay below 256, which even a bf16 accumulator holds exactly.
_TOKEN_DENSITY = 0.08
_MAX_MESSAGE_CHARACTERS = 600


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
        # The name comes first, in case the kernel kills the process.
        print(f"[{number}/{len(names)}] {name} ... ", end="", flush=True)
        try:
            remark = every_check[name]()
        except Exception as error:  # Whatever stops one kernel, the others still matter.
            message = f"{type(error).__name__}: {error}"
            failures[textwrap.shorten(message, _MAX_MESSAGE_CHARACTERS)].append(name)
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
    # Fragments come first, since they tell a wrong lane map from a wrong kernel.
    instructions = instructions_of(target)
    return {
        **{f"fragment {each.name}": partial(_check_fragment, each) for each in instructions},
        **{f"matmul {each.name}": partial(_check_pinned, each) for each in instructions},
        **{
            f"format {name}, {tokens} tokens": partial(_check_format, each, tokens)
            for name, each in FORMATS.items()
            for tokens in (_FEW_TOKENS, _TOKENS)
        },
    }


def _check_fragment(instruction: Instruction) -> None:
    """Runs one instruction with each index set, and with each block that it can broadcast."""
    random = np.random.default_rng(0)
    a_operand, b_operand, c_operand = operands_of(instruction)
    b, c = (_integers(random, each, each.shape) for each in (b_operand, c_operand))
    with jax.enable_x64(instruction.c_type.bits == 64):
        others = fragment.load(b, instruction, "B"), fragment.load(c, instruction, "C")

        def require_product(
            a: Array, first: fragment.Fragment, *index: Any, **options: Any
        ) -> None:
            result = fragment.store(fragment.mma(first, *others, *index, **options))
            _require_exact(result, _wide(a) @ _wide(b) + _wide(c), options)

        if instruction.sparse:
            shape = instruction.m, instruction.index_sets * instruction.k
            a = _two_of_four(random, _integers(random, a_operand, shape))
            sparse = compress(a, axis=-1)
            index = fragment.load_index(sparse, instruction, sets=instruction.index_sets)
            for number, part in enumerate(np.split(a, instruction.index_sets, axis=1)):
                kept = fragment.load(sparse, instruction, "A", (0, number * instruction.k))
                require_product(part, kept, index, **{set_modifier(instruction): number})
            return
        a = _integers(random, a_operand, a_operand.shape)
        require_product(a, fragment.load(a, instruction, "A"))
        if instruction.family == "mfma" and instruction.blocks > 1:
            cbsz = instruction.blocks.bit_length() - 1
            for block in range(instruction.blocks):
                require_product(a[block], fragment.load(a, instruction, "A"), cbsz=cbsz, abid=block)


def _check_pinned(instruction: Instruction) -> None:
    random = np.random.default_rng(0)
    a_operand, b_operand, _ = operands_of(instruction)
    tokens = _integers(random, b_operand, (_TOKENS, _K))
    tokens[random.random(tokens.shape) > _TOKEN_DENSITY] = 0
    weight = _integers(random, a_operand, (_OUTPUTS, _K))
    weight = _two_of_four(random, weight) if instruction.sparse else weight
    with jax.enable_x64(instruction.c_type.bits == 64):
        result = matmul(
            tokens,
            compress(weight, axis=-1) if instruction.sparse else weight,
            transpose_b=True,
            instruction=instruction.name,
            precision="ANY_F8_ANY_F8_F32_FAST_ACCUM" if instruction.short_sums else "default",
        )
    _require_exact(result, _wide(tokens) @ _wide(weight).T, {})


def _check_format(chosen: Format, token_count: int) -> str:
    tokens = chosen.random_tokens(token_count, _K)
    weight = chosen.random_weight(_OUTPUTS, _K)
    # Insist on our kernel if there is one, since "auto" may leave so small a product to XLA.
    try:
        explanation = explain(tokens, weight, backend="mma", **chosen.options)
    except ValueError:
        explanation = explain(tokens, weight, **chosen.options)
    result = matmul(tokens, weight, backend=explanation.backend, **chosen.options)
    assert_matmul_close(result, tokens, weight, **chosen.options)
    return explanation.instruction or ("XLA" if explanation.backend == "xla" else "CPU kernel")


def _integers(random: np.random.Generator, operand: Operand, shape: tuple[int, ...]) -> Array:
    """Random integers, so small that every operand type holds them exactly."""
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
