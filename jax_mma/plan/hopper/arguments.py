"""The launch of the Hopper kernel: its grid, tensor maps and schedule."""

from math import sqrt

from jax_mma.isa.dtypes import NumberType
from jax_mma.plan.config import Form
from jax_mma.plan.hopper.cost import resident_clusters
from jax_mma.plan.launch import Argument, Launch, Pointer, TensorMap, schedule, shared_arguments
from jax_mma.plan.problem import INDEX_WORD_DEPTH, Layout, block_values, ceil_div
from jax_mma.plan.roles import Roles
from jax_mma.plan.sm90 import (
    INDEX_PADDING_ROWS,
    SLICE_ROWS,
    SWIZZLE_BYTES,
    HopperConfig,
)
from jax_mma.plan.tiling import Sizes, Tiling

_TMA_ALIGNMENT = 16


def launch_for(
    roles: Roles,
    config: HopperConfig,
    tiling: Tiling,
    weight_form: Form,
    token_form: Form,
    cores: int,
) -> Launch:
    sizes = roles.sizes
    patches = sizes.patches(tiling)
    # Partial sums overwrite the ring, so a cluster that splits cannot go on to another patch.
    resident = resident_clusters(config, tiling, cores)
    clusters = patches if tiling.splits > 1 else min(patches, resident)

    weight_is_read_once = sizes.patch_grid(tiling)[1] == 1 and sizes.weight_matrices == sizes.batch
    result_map = _result_map(config, sizes)
    arguments: list[Argument] = [
        _shared_by(tiling.cluster_tokens, _weight_map(config, weight_form, sizes)),
        _index_map(config, weight_form, sizes),
        _shared_by(
            tiling.cluster_rows,
            _dense_map("tokens", token_form, sizes.token_matrices, config.tokens, config.depth),
        ),
        result_map,
        [Pointer("result"), int(result_map.buffer is not None)],
        *shared_arguments(roles),
        schedule(sizes, tiling, config.depth, _band(config, tiling, resident)),
        int(weight_is_read_once),
    ]
    blocks = clusters * tiling.cluster_blocks
    return Launch(blocks, config.threads, tiling.cluster_blocks, config.shared_bytes, arguments)


def weight_lines(config: HopperConfig) -> int:
    """The lines of a panel of a blocked weight."""
    return config.stored_weight_depth // block_values(config.product.weight_type.bits)


def box_shapes(config: HopperConfig) -> dict[str, tuple[int, int]]:
    """The bytes of one line, and the lines, of the box of each tensor map."""
    product = config.product

    def dense(element: NumberType, extent: int, other: int, contiguous: bool) -> tuple[int, int]:
        columns, lines = (extent, other) if contiguous else (other, extent)
        return min(columns * element.bits // 8, SWIZZLE_BYTES), lines

    weight, layout = product.weight_type, product.weight_layout
    if layout.blocked:
        block_bytes = block_values(weight.bits) * weight.bits // 8
        a = min(config.rows, 64 if block_bytes > 16 else 128) * block_bytes, weight_lines(config)
    else:
        a = dense(weight, config.rows, config.depth, layout is Layout.TRANSPOSED)
    token_type, token_layout = product.token_form
    metadata = 2 * (config.rows + INDEX_PADDING_ROWS), config.depth // INDEX_WORD_DEPTH
    output = product.output
    return {
        "A": a,
        "B": dense(token_type, config.tokens, config.depth, token_layout is Layout.TRANSPOSED),
        "Metadata": metadata if product.sparse else (0, 0),
        "Output": dense(output.type, SLICE_ROWS, config.chunk_tokens, output.rows_contiguous),
    }


def _band(config: HopperConfig, tiling: Tiling, resident: int) -> int:
    """The width in patches at which a wave reads as many bytes of tokens as of weight."""
    weight_bytes = (config.weight_bytes + config.index_bytes) * tiling.cluster_rows
    token_bytes = config.token_bytes * tiling.cluster_tokens
    return max(1, round(sqrt(resident * weight_bytes / token_bytes)))


def _shared_by(blocks: int, tensor: TensorMap) -> TensorMap:
    return tensor._replace(box_lines=tensor.box_lines // blocks)


def _swizzled_map(
    buffer: str, element: NumberType, shape: tuple[int, int, int], tile: tuple[int, int]
) -> TensorMap:
    """The map behind SwizzledPanels. Both shapes lead with the columns."""
    columns, lines, matrices = shape
    tile_columns, tile_lines = tile
    element_bytes = ceil_div(element.bits, 8)
    line_bytes = min(tile_columns * element.bits // 8, SWIZZLE_BYTES)
    return TensorMap(
        buffer,
        element_bytes,
        columns * element.bits // 8 // element_bytes,
        lines,
        matrices,
        box_columns=line_bytes // element_bytes,
        box_lines=tile_lines,
        swizzle_bytes=line_bytes if line_bytes > _TMA_ALIGNMENT else 0,
    )


def _dense_map(buffer: str, form: Form, matrices: int, extent: int, depth: int) -> TensorMap:
    matrices *= form.parts
    if form.layout is Layout.DEPTH_MAJOR:
        return _swizzled_map(
            buffer, form.type, (form.depth, form.extent, matrices), (depth, extent)
        )
    return _swizzled_map(buffer, form.type, (form.extent, form.depth, matrices), (extent, depth))


def _blocks(form: Form) -> tuple[int, int]:
    """The number of blocks along a blocked operand's depth, and the depth of one."""
    block_depth = block_values(form.type.bits) * (2 if form.layout is Layout.SPARSE else 1)
    return ceil_div(form.depth, block_depth), block_depth


def _weight_map(config: HopperConfig, form: Form, sizes: Sizes) -> TensorMap:
    if not form.layout.blocked:
        return _dense_map("weight", form, sizes.weight_matrices, config.rows, config.depth)
    word_bytes = 8
    block_bytes = block_values(form.type.bits) * form.type.bits // 8
    panel_rows = min(config.rows, 64 if block_bytes > 16 else 128)
    return TensorMap(
        "weight",
        word_bytes,
        columns=form.value_extent(sizes.rows) * block_bytes // word_bytes,
        lines=_blocks(form)[0],
        matrices=sizes.weight_matrices,
        box_columns=panel_rows * block_bytes // word_bytes,
        box_lines=weight_lines(config),
    )


def _index_map(config: HopperConfig, form: Form, sizes: Sizes) -> TensorMap:
    if form.layout is not Layout.SPARSE:
        return TensorMap(None)
    blocks, block_depth = _blocks(form)
    return TensorMap(
        "indices",
        element_bytes=4,
        columns=form.extent // 2,
        lines=blocks * block_depth // INDEX_WORD_DEPTH,
        matrices=sizes.weight_matrices,
        box_columns=(config.rows + INDEX_PADDING_ROWS) // 2,
        box_lines=config.depth // INDEX_WORD_DEPTH,
    )


def _result_map(config: HopperConfig, sizes: Sizes) -> TensorMap:
    """An unused map where TMA cannot store the result, and the kernel's threads do."""
    element = config.product.output.type
    shape, chunk = (sizes.rows, sizes.tokens), (SLICE_ROWS, config.chunk_tokens)
    if not config.product.output.rows_contiguous:
        shape, chunk = shape[::-1], chunk[::-1]
    if any(columns * element.bits % (8 * _TMA_ALIGNMENT) for columns in (shape[0], chunk[0])):
        return TensorMap(None)
    return _swizzled_map("result", element, (*shape, sizes.batch), chunk)
