"""Writes the few lines that instantiate a kernel template: a struct of named choices."""

from functools import lru_cache

from jax_mma.compiler.epilogue import CPP_TYPES, statements
from jax_mma.compiler.source import KernelSource, headers_for
from jax_mma.compiler.wgmma import wgmma_header
from jax_mma.isa.dtypes import NumberType
from jax_mma.isa.target import Target
from jax_mma.plan.config import KernelConfig
from jax_mma.plan.expression import Expression
from jax_mma.plan.hopper.config import HopperConfig
from jax_mma.plan.problem import Layout

_MAIN = """\
#include "instruction.cuh"
#include "{header}"

namespace jax_mma {{

struct Config {{
  {members}

  static JAX_MMA_DEVICE EpilogueResult epilogue(EpilogueValue sum, const EpilogueValue* terms) {{
    {epilogue}
  }}
}};

using Kernel = {kernel}<Config>;

JAX_MMA_KERNEL(jax_mma_kernel, Kernel::Parameters, Config::kThreads, Config::kBlocksPerCore) {{
  Kernel::run(parameters);
}}

}}  // namespace jax_mma
"""

_TILES = {
    Layout.DEPTH_MAJOR: "DepthMajorTile",
    Layout.TRANSPOSED: "TransposedTile",
    Layout.SPARSE: "BlockedTile",
    Layout.PACKED: "BlockedTile",
}

# A string names a type; the rest are constants.
Members = dict[str, str | int | bool]


@lru_cache(maxsize=1024)
def render(config: KernelConfig, target: Target) -> KernelSource:
    assert isinstance(config, HopperConfig)
    product = config.product
    instruction = wgmma_header(
        config.instruction,
        a_in_registers=product.weight_in_registers,
        a_transposed=product.weight_layout is Layout.TRANSPOSED,
        b_transposed=product.token_layout is Layout.TRANSPOSED,
    )
    members = _hopper_members(config) | _epilogue_members(product.epilogue, product.terms)
    main = _MAIN.format(
        header="kernels/hopper.cuh",
        kernel="HopperKernel",
        members="\n  ".join(_declaration(name, value) for name, value in members.items()),
        epilogue="\n    ".join(statements(product.epilogue)),
    )
    return KernelSource(main, (*headers_for(target), ("instruction.cuh", instruction)))


def _declaration(name: str, value: str | int | bool) -> str:
    if isinstance(value, str):
        return f"using {name} = {value};"
    cpp_type = "bool" if isinstance(value, bool) else "uint32_t"
    return f"static constexpr {cpp_type} {name} = {str(value).lower()};"


def _epilogue_members(
    epilogue: Expression, terms: tuple[tuple[NumberType, bool, bool], ...]
) -> Members:
    rendered = (
        f"Term<{element.cpp}, {str(by_row).lower()}, {str(by_token).lower()}>"
        for element, by_row, by_token in terms
    )
    return {
        "Terms": f"TermList<{', '.join(rendered)}>",
        "EpilogueValue": CPP_TYPES[epilogue[0].type],
        "EpilogueResult": CPP_TYPES[epilogue[-1].type],
    }


def _hopper_members(config: HopperConfig) -> Members:
    product, arithmetic = config.product, config.product.arithmetic
    weight_tile, token_tile = _TILES[product.weight_layout], _TILES[product.token_layout]
    return {
        "kRows": config.rows,
        "kTokens": config.tokens,
        "kDepth": config.depth,
        "kRoundDepth": config.round_depth,
        "kStages": config.stages,
        "kOutputBuffers": config.output_buffers,
        "kSharedBytes": config.shared_bytes,
        "kCanSplit": config.can_split,
        "kConsumers": config.consumers,
        "kThreads": config.threads,
        "kBlocksPerCore": config.blocks_per_core,
        "kProducerRegisters": config.producer_registers,
        "kConsumerRegisters": config.consumer_registers,
        "kWeightInRegisters": product.weight_in_registers,
        "kPromotes": product.promotes,
        "kGroupDepth": product.group_depth,
        "kWeightParts": arithmetic.weight_parts,
        "kTokenParts": arithmetic.token_parts,
        "kFinestGrade": arithmetic.finest_grade,
        "kBatchAxes": product.batch_axes,
        "kOutputRowsContiguous": product.result_rows_contiguous,
        "Instruction": "jax_mma::Instruction",
        "WeightElement": product.weight_type.cpp,
        "WeightTile": f"{weight_tile}<WeightElement, kRows, {config.stored_weight_depth}>",
        "TokenTile": f"{token_tile}<{arithmetic.token_type.cpp}, kTokens, kDepth>",
        "ScaleElement": product.scale_type.cpp,
        "Sum": config.sum_type.cpp,
        "OutputElement": product.result_type.cpp,
    }
