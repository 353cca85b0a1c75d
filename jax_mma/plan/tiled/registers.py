"""Estimates whether a config fits its target's registers. The tests check that no tile spills."""

from jax_mma.plan.problem import Layout
from jax_mma.plan.warp_mma import Source, TiledConfig

_SPARE = 40  # for addresses, counters and a conversion's temporaries
_EXPANSION = 24
_CROWDING = 28
_SEVERAL_BLOCKS = 16  # their short slices have an address each


def fits_registers(config: TiledConfig) -> bool:
    product, row = config.product, config.instruction
    # Pairs of f16 sums are unpacked at the end.
    accumulators = config.thread_values * max(row.c_type.bits, 32) // 32
    accumulators *= 1 + (product.arithmetic.finest_grade > 0)
    others = _for_fragments(config) + _for_promotion(config)
    if not product.copies_asynchronously:
        others += _for_staging(config, product.weight, config.rows)
        others += _for_staging(config, product.tokens, config.tokens)

    two_files = product.target_name == "gfx908"  # one for accumulators, and one for the rest
    if row.family != "mfma" or config.warps > 4:
        return accumulators < 128 and others <= 128 if two_files else accumulators + others < 240
    # With one wave on each SIMD, CDNA has 256 more registers, on which only matrix instructions
    # compute. Only the sparse ones work in place: without room, clang shuffles the others'.
    most = 64 if product.arithmetic.promoted_type else 256 if row.sparse else 192
    return accumulators <= most and others <= (256 if two_files else max(256, 448 - accumulators))


def _for_fragments(config: TiledConfig) -> int:
    product, row = config.product, config.instruction
    # Compilers repack the operands of the old 8-row shapes and of 6-bit types, and wmma's f16
    # fragments hold each element twice.
    widths = (row.a_type.bits, row.b_type.bits)
    repacked = 6 in widths or (row.family == "mma" and row.m == 8 and max(widths) <= 16)
    copies = 2 if repacked or row.family == "wmma" else 1
    copies *= max(product.weight.parts, product.tokens.parts)
    slice_bytes = copies * config.fragment_bytes * config.repeats * row.k // config.depth
    spare = _SPARE * (1 + repacked)
    spare += _SEVERAL_BLOCKS * (row.blocks > 1 and not product.arithmetic.promoted_type)
    return slice_bytes // (4 * product.target.warp_threads) + spare


def _for_promotion(config: TiledConfig) -> int:
    product, weight = config.product, config.product.weight
    if product.arithmetic.promoted_type is None:
        return 0
    if product.target.vendor == "amd":
        return config.thread_values + _CROWDING * product.sum_type.integer  # each is converted
    # NVIDIA's compiler starts a stage's next round before it has promoted the last. It also loads
    # far ahead in a long step, and keeps an address for each line in flight.
    sums = config.thread_values * (1 + (config.depth > config.round_depth))
    many_lines = weight.layout is Layout.TRANSPOSED and weight.element.bits == 8
    return sums + _CROWDING * (config.step_depth >= 128 or many_lines)


def _for_staging(config: TiledConfig, source: Source, extent: int) -> int:
    """For the units on their way to shared memory, an address for each, and one converted line."""
    positions, depth = config.unit(source, extent)
    units, words = config.units(source, extent), source.stored_bytes(positions, depth) // 4
    held = units * (words + 2)
    if units == 1 and source.layout is Layout.TRANSPOSED and words > 8:
        held += words  # its successor is already on its way
    expands = source.layout is Layout.SPARSE and config.product.expands
    if not (source.converts or expands):
        return held
    converted = source.parts * depth * source.element.bits // 32
    return held + converted + (converted + _EXPANSION) * expands
