"""Writes the few lines that instantiate a kernel template: a struct of named choices."""

from functools import lru_cache

from jax_mma.compiler.epilogue import CPP_TYPES, statements
from jax_mma.compiler.source import KernelSource, headers_for
from jax_mma.compiler.warp_instruction import warp_instruction_header
from jax_mma.compiler.wgmma import wgmma_header
from jax_mma.isa.layout import LaneLayout, Mode
from jax_mma.isa.target import Target
from jax_mma.isa.tile import run_length, warp_tile
from jax_mma.plan.config import KernelConfig
from jax_mma.plan.hopper.arguments import box_shapes
from jax_mma.plan.problem import Layout
from jax_mma.plan.roles import Output
from jax_mma.plan.sm90 import HopperConfig
from jax_mma.plan.warp_mma import SharedTile, Source, TiledConfig

_MAIN = """\
#include "instruction.cuh"
{includes}

namespace jax_mma {{

{config}

using Kernel = {kernel}<Config>;

JAX_MMA_KERNEL(jax_mma_kernel, Kernel::Parameters, Config::kThreads, Config::kCtasPerSm) {{
  Kernel::run(parameters);
}}

}}  // namespace jax_mma
"""

_LAYOUTS = {
    Layout.DEPTH_MAJOR: "kKMajor",
    Layout.TRANSPOSED: "kMnMajor",
    Layout.SPARSE: "kSparse",
    Layout.PACKED: "kPacked",
}

_HOPPER_TILES = {
    Layout.DEPTH_MAJOR: "KMajorTile",
    Layout.TRANSPOSED: "MnMajorTile",
    Layout.SPARSE: "BlockedTile",
    Layout.PACKED: "BlockedTile",
}

# A string names a type, a dict is a nested struct, and a list holds the lines of a function.
Members = dict[str, "str | int | bool | Layout | list[str] | Members"]


@lru_cache(maxsize=1024)
def render(config: KernelConfig, target: Target) -> KernelSource:
    if isinstance(config, HopperConfig):
        product = config.product
        instruction = wgmma_header(
            config.instruction,
            a_in_registers=product.weight_in_registers,
            a_transposed=product.weight_layout is Layout.TRANSPOSED,
            b_transposed=product.token_layout is Layout.TRANSPOSED,
        )
        return instantiate(
            "Sm90Kernel", ["sm90/kernel.cuh"], _hopper_members(config), instruction, target
        )
    assert isinstance(config, TiledConfig)
    pipeline = "async" if config.product.copies_asynchronously else "register"
    members = _tiled_members(config) | {"Pipeline": f"{pipeline.title()}Pipeline<Config>"}
    instruction = warp_instruction_header(config.instruction)
    return instantiate(
        "WarpMmaKernel",
        ["warp_mma/kernel.cuh", f"warp_mma/{pipeline}_pipeline.cuh"],
        members,
        instruction,
        target,
    )


def instantiate(
    kernel: str, files: list[str], members: Members, instruction: str, target: Target
) -> KernelSource:
    """The source of `kernel<Config>`, from include paths and the text of instruction.cuh."""
    main = _MAIN.format(
        includes="\n".join(f'#include "{name}"' for name in files),
        config="\n".join(
            _declaration("Config", {"Instruction": "jax_mma::Instruction", **members})
        ),
        kernel=kernel,
    )
    return KernelSource(main, (*headers_for(target), ("instruction.cuh", instruction)))


def _declaration(name: str, value: "str | int | bool | Layout | list[str] | Members") -> list[str]:
    match value:
        case dict():
            lines = [line for member in value.items() for line in _declaration(*member)]
            return [f"struct {name} {{", *(f"  {line}" for line in lines), "};"]
        case list():
            return [f"static JAX_MMA_DEVICE {name} {{", *(f"  {line}" for line in value), "}"]
        case str():
            return [f"using {name} = {value};"]
        case Layout():
            return [f"static constexpr Layout {name} = Layout::{_LAYOUTS[value]};"]
    cpp_type = "bool" if isinstance(value, bool) else "uint32_t"
    return [f"static constexpr {cpp_type} {name} = {_literal(value)};"]


def _literal(value: int) -> str:
    return str(value).lower()


def _output_members(output: Output) -> Members:
    terms = (
        f"Term<{element.cpp}, {_literal(by_row)}, {_literal(by_token)}>"
        for element, by_row, by_token in output.terms
    )
    return {
        "kBatchAxes": output.batch_axes,
        "kOutputMMajor": output.rows_contiguous,
        "OutputElement": output.type.cpp,
        "Terms": f"TermList<{', '.join(terms)}>",
        "EpilogueValue": CPP_TYPES[output.epilogue[0].type],
        "EpilogueResult": CPP_TYPES[output.epilogue[-1].type],
        "EpilogueResult epilogue(EpilogueValue sum, const EpilogueValue* terms)": statements(
            output.epilogue
        ),
    }


def _common_members(config: HopperConfig | TiledConfig) -> Members:
    product = config.product
    return {
        "kTileM": config.rows,
        "kTileN": config.tokens,
        "kTileK": config.depth,
        "kIntervalK": config.round_depth,
        "kStages": config.stages,
        "kSmemBytes": config.shared_bytes,
        "kThreads": config.threads,
        "kPromotes": product.arithmetic.promoted_type is not None,
        "kMaxOrder": product.arithmetic.finest_grade,
        "kGroupSize": product.group_depth,
        "ScaleElement": product.scale_type.cpp,
        "Accumulator": (product.arithmetic.promoted_type or config.instruction.c_type).cpp,
        **_output_members(product.output),
    }


def _hopper_members(config: HopperConfig) -> Members:
    product, arithmetic = config.product, config.product.arithmetic
    weight_type = product.weight_type.cpp
    weight_tile, token_tile = (
        _HOPPER_TILES[product.weight_layout],
        _HOPPER_TILES[product.token_layout],
    )
    return {
        **_common_members(config),
        "kOutputBuffers": config.output_buffers,
        **_box_members(config),
        "kCanSplit": config.can_split,
        "kConsumers": config.consumers,
        "kCtasPerSm": config.blocks_per_core,
        "kProducerRegisters": config.producer_registers,
        "kConsumerRegisters": config.consumer_registers,
        "kAInRegisters": product.weight_in_registers,
        "kAParts": arithmetic.weight_parts,
        "kBParts": arithmetic.token_parts,
        "ATile": f"{weight_tile}<{weight_type}, kTileM, {config.stored_weight_depth}>",
        "BTile": f"{token_tile}<{arithmetic.token_type.cpp}, kTileN, kTileK>",
    }


def _box_members(config: HopperConfig) -> Members:
    members: Members = {}
    for name, (line_bytes, lines) in box_shapes(config).items():
        members |= {f"k{name}BoxBytes": line_bytes, f"k{name}BoxLines": lines}
    return members


def _tiled_members(config: TiledConfig) -> Members:
    product = config.product
    return {
        **_common_members(config),
        "kIterationK": config.step_depth,
        "kWarpsM": config.row_warps,
        "kWarpsN": config.token_warps,
        "kCtasPerSm": 1,
        "kProducts": product.arithmetic.products,
        "kChiplets": product.target.chiplets,
        "A": _operand_members(config, product.weight, config.weight_tile, product.expands),
        "B": _operand_members(config, product.tokens, config.token_tile, False),
        "Fragments": _fragment_members(config),
    }


def _operand_members(
    config: TiledConfig, source: Source, tile: SharedTile, expands: bool
) -> Members:
    arguments = ", ".join(map(_literal, (tile.extent, tile.depth, tile.transposed, tile.padding)))
    unit_extent, unit_depth = config.unit(source, tile.extent)
    return {
        "kThreadTileMn": unit_extent,
        "kThreadTileK": unit_depth,
        "Stored": source.stored.cpp,
        "Element": source.element.cpp,
        "Tile": f"SmemTile<Element, {arguments}>",
        "kLayout": source.layout,
        "kTileMn": tile.extent,
        "kParts": source.parts,
        "kExpands": expands,
    }


def _fragment_members(config: TiledConfig) -> Members:
    row = config.instruction
    m, n = config.product.fragment_shape
    members: Members = {
        "kM": m,
        "kN": n,
        "kK": row.k * config.repeats,
        "kRepeats": config.repeats,
        "kPasses": row.blocks if row.family == "mfma" else 1,
    }
    if row.family == "wmma":
        return members
    tile = warp_tile(row, config.repeats)
    layouts = {"A": tile.a, "B": tile.b, "C": tile.c, "Index": tile.index}
    return members | {name: _layout_members(layout) for name, layout in layouts.items() if layout}


def _layout_members(layout: LaneLayout) -> Members:
    def terms(number: str, modes: tuple[Mode, ...], direction: str) -> list[str]:
        found, unit = [], 1
        for mode in modes:
            if mode.size > 1 and (stride := getattr(mode, direction)):
                found.append(f"{number} / {unit} % {mode.size} * {stride}")
            unit *= mode.size
        return found

    def function(direction: str) -> list[str]:
        both = terms("thread", layout.thread_modes, direction) + terms(
            "value", layout.value_modes, direction
        )
        return [f"return {' + '.join(both) or 0};"]

    return {
        "kValues": layout.values,
        "kRun": run_length(layout),
        "uint32_t row(uint32_t thread, uint32_t value)": function("rows"),
        "uint32_t column(uint32_t thread, uint32_t value)": function("columns"),
    }
