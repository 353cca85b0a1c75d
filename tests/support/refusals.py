"""The tiles that the warp_mma family does not offer for f16 tokens. Any other loss is a fault."""

_LARGEST = {(256, 256)}
_LARGE = {(128, 256), (256, 128), *_LARGEST}
_LARGE_OR_TALL = {(256, 64), *_LARGE}
_FROM_128_SQUARED = {(128, 128), *_LARGE_OR_TALL}

# These do not fit the registers: dense, 2:4, dense with group scales, and 2:4 with them.
_NVIDIA = _LARGEST, _LARGEST, _LARGE_OR_TALL, _FROM_128_SQUARED
_CDNA3 = set(), set(), _LARGEST, _LARGE
_RDNA4 = {(256, 64), *_LARGEST}, _LARGE_OR_TALL, _LARGE_OR_TALL, _FROM_128_SQUARED
_TOO_LARGE = {
    "gfx908": (_LARGEST, _LARGEST, _LARGE, _FROM_128_SQUARED),
    # f16 runs on its f32 instructions, which need twice the smem too.
    "gfx90a": (set(), _LARGEST, _LARGE_OR_TALL, {(128, 64), *_FROM_128_SQUARED}),
    "gfx942": _CDNA3,
    "gfx950": _CDNA3,
    "gfx1200": _RDNA4,
    "gfx1201": _RDNA4,
}


def lacks_tile(target, tile, *, sparse, groups):
    fragments_are_wider = tile == (128, 8) and (target == "sm_70" or target.startswith("gfx"))
    return fragments_are_wider or tile in _TOO_LARGE.get(target, _NVIDIA)[sparse + 2 * groups]
