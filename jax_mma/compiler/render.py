"""Writes the few lines that instantiate a kernel template: a struct of named choices."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from jax_mma.compiler.epilogue import CPP_TYPES, statements
from jax_mma.compiler.source import KernelSource, headers_for
from jax_mma.compiler.warp_instruction import warp_instruction_header
from jax_mma.compiler.wgmma import wgmma_header
from jax_mma.isa.layout import LaneLayout
from jax_mma.isa.target import Target
from jax_mma.isa.tile import run_length
from jax_mma.plan.config import GpuConfig, Members
from jax_mma.plan.launch import Launch
from jax_mma.plan.problem import Layout, Ragged

_MAIN = """\
#include "instruction.cuh"
{includes}

namespace jax_mma {{

{config}

using Kernel = {kernel}<Config>;
{assertions}

JAX_MMA_KERNEL(jax_mma_kernel, Kernel::Parameters, Config::kThreads, Config::kCtasPerSm) {{
  Kernel::run(parameters);
}}

}}  // namespace jax_mma
"""

_LAYOUTS = {
    Layout.K_MAJOR: "kKMajor",
    Layout.MN_MAJOR: "kMnMajor",
    Layout.SPARSE: "kSparse",
    Layout.PACKED: "kPacked",
}


@lru_cache(maxsize=1024)
def render(config: GpuConfig) -> KernelSource:
    members = config.common_members() | _output_members(config) | config.members()
    write_header = wgmma_header if config.instruction.family == "wgmma" else warp_instruction_header
    header = write_header(config.instruction, **config.instruction_options)
    launch = config.launch()
    return instantiate(config.kernel, config.includes, members, header, launch, config.target)


def instantiate(
    kernel: str,
    includes: Sequence[str],
    members: Members,
    instruction_header: str,
    launch: Launch,
    target: Target,
) -> KernelSource:
    """The source of `kernel<Config>`, which compiles only if its Parameters lie as `launch`'s."""
    members = {
        "Instruction": "jax_mma::Instruction",
        "kThreads": launch.threads,
        "kSmemBytes": launch.smem_bytes,
        **members,
    }
    fields, size = launch.layout()
    assertions = [f"static_assert(sizeof(Kernel::Parameters) == {size});"] + [
        f"static_assert(JAX_MMA_OFFSET_OF(Kernel::Parameters, {path}) == {offset});"
        for path, offset, _ in fields
    ]
    main = _MAIN.format(
        includes="\n".join(f'#include "{name}"' for name in includes),
        config="\n".join(_declaration("Config", members)),
        kernel=kernel,
        assertions="\n".join(assertions),
    )
    return KernelSource(main, (*headers_for(target), ("instruction.cuh", instruction_header)))


def _declaration(name: str, value: Any) -> list[str]:
    """A string names a type, a dict is a nested struct, and a list is the body of a function."""
    match value:
        case dict():
            lines = [line for member in value.items() for line in _declaration(*member)]
            return [f"struct {name} {{", *(f"  {line}" for line in lines), "};"]
        case list():
            return [f"static JAX_MMA_DEVICE {name} {{", *(f"  {line}" for line in value), "}"]
        case str():
            return [f"using {name} = {value};"]
        case LaneLayout():
            return _declaration(name, _lane_layout_members(value))
        case Ragged() | None:
            axis = value.name if value else "None"
            return [f"static constexpr Ragged {name} = Ragged::k{axis};"]
        case Layout():
            return [f"static constexpr Layout {name} = Layout::{_LAYOUTS[value]};"]
    cpp_type = "bool" if isinstance(value, bool) else "uint32_t"
    return [f"static constexpr {cpp_type} {name} = {_literal(value)};"]


def _literal(value: int) -> str:
    return str(value).lower()


def _output_members(config: GpuConfig) -> Members:
    problem = config.kernel_problem
    folded: dict[int, str] = {}
    if config.folds_terms:
        folded |= dict.fromkeys(problem.a.scale_terms, "kIntoA")
        folded |= dict.fromkeys(problem.a.up_scale_terms, "kIntoUp")
    terms = (
        f"Term<{term.type.cpp}, {_literal(term.varies_along_m)}, {_literal(term.varies_along_n)}, "
        f"Folded::{folded.get(index, 'kNo')}>"
        for index, term in enumerate(problem.terms)
    )
    steps = problem.epilogue
    arguments = "EpilogueValue sum, EpilogueValue up_sum, const EpilogueValue* terms"
    return {
        "kGated": problem.a.is_paired,
        "kBatchAxes": len(problem.batch),
        "kOutputMMajor": problem.output_m_major,
        "OutputElement": problem.output_type.cpp,
        "Terms": f"TermList<{', '.join(terms)}>",
        "EpilogueValue": CPP_TYPES[steps[0].type],
        "EpilogueResult": CPP_TYPES[steps[-1].type],
        f"EpilogueResult epilogue({arguments})": statements(steps),
    }


def _lane_layout_members(layout: LaneLayout) -> Members:
    def coordinate(direction: str) -> list[str]:
        addends = []
        for number, modes in (("thread", layout.thread_modes), ("value", layout.value_modes)):
            unit = 1
            for mode in modes:
                if mode.size > 1 and (stride := getattr(mode, direction)):
                    addends.append(f"{number} / {unit} % {mode.size} * {stride}")
                unit *= mode.size
        return [f"return {' + '.join(addends) or 0};"]

    return {
        "kValues": layout.values,
        "kRun": run_length(layout),
        "uint32_t row(uint32_t thread, uint32_t value)": coordinate("rows"),
        "uint32_t column(uint32_t thread, uint32_t value)": coordinate("columns"),
    }
