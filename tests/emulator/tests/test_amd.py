"""The emulator's AMD builtins: lane maps, modifiers, arithmetic and refusals."""

import itertools
import re
from functools import cache

import numpy as np
import pytest

from tests.emulator.build import BuildError
from tests.emulator.harness import DriverError
from tests.emulator.instruction import InstructionError, translate
from tests.emulator.instruction.amd import TARGETS_OF
from tests.emulator.probe import (
    DTYPES,
    LEGAL_NIBBLES,
    Probe,
    bits_of,
    expand,
    places_from,
    small_integers,
    unpack,
)
from tests.emulator.processors import PROCESSORS
from tests.support.reference_data import AMD_ARCHITECTURES, amd_builtins, amd_layout, amd_mnemonic

TARGETS = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1201")
F8F6F4 = ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")
UNIT_SCALES = (0, 127, 0, 127)  # For each operand, a byte's number and the word that holds it.


def builtins_of(target):
    return [name for name, targets in TARGETS_OF.items() if target in targets]


def cpp_type(spelling):
    bits, count = re.fullmatch(r"[a-z]+(\d+)(?:x(\d+))?", spelling).groups("1")
    return f"Vector<uint{bits}_t, {count}>"


def call(builtin):
    """With the signature that clang has. `options` are its immediates, in order."""
    row = amd_builtins()[builtin]
    registers = ["a", "b", "c", *(["index"] if is_sparse(builtin) else [])]
    options = (f"options[{i}]" for i in itertools.count())
    arguments = []
    for spelling in row["arguments"].split():
        if spelling == "bool" or not registers:
            arguments.append(next(options))
        else:
            name = registers.pop(0)
            arguments.append(name if name == "index" else f"as<{cpp_type(spelling)}>({name})")
    return (
        f"as<{cpp_type(row['returns'])}>(d) = __builtin_amdgcn_{builtin}({', '.join(arguments)});"
    )


@cache
def probe(target):
    return Probe(target, {builtin: call(builtin) for builtin in builtins_of(target)})


def is_sparse(builtin):
    return builtin.startswith(("smfmac", "swmmac"))


def types_of(builtin, target):
    """Of A, B and D."""
    fnuz = "fnuz" if target == "gfx942" else ""
    renamed = {"fp8": f"e4m3{fnuz}", "bf8": f"e5m2{fnuz}", "xf32": "tf32"}
    renamed |= {"i8": "s8", "iu8": "s8", "i32": "s32"}
    d, *inputs = re.findall(r"xf32|b?f(?:16|32|64)|fp8|bf8|iu?8|i32", builtin)
    return [renamed.get(name, name) for name in (inputs[0], inputs[-1], d)]


def tabulated_places(builtin, target, **modifiers):
    arch, mnemonic = AMD_ARCHITECTURES[target], amd_mnemonic(builtin, target)
    modified = "K" if is_sparse(builtin) else "A"
    places = {
        operand: places_from(
            amd_layout(arch, mnemonic, operand, **(modifiers if operand == modified else {}))
        )
        for operand in {"A", "B", "D", modified}
    }
    if is_sparse(builtin):
        places["K"] = places["K"][:, :, ::4]
        places["A"] = places["A"][:, :, ::2].copy()
        places["A"][:, :, 1::2, 1] += bits_of(types_of(builtin, target)[0])
    return places


def gfx950_places(builtin, types, abid=0):
    """For the shapes that no table covers, from the formulas that AMD has published."""
    m, depth = map(int, re.search(r"(\d+)x\d+x(\d+)", builtin).groups())
    per_lane, groups = depth * m // 64, 64 // m
    line, k = np.indices((1, m, depth))[1:]

    def inputs(dtype, run):
        element = run * (k // (run * groups)) + k % run
        return np.stack([line + m * (k // run % groups), element * bits_of(dtype)], axis=-1)

    a, b = (
        inputs(t, 16 if "scale" in builtin and bits_of(t) == 8 else per_lane) for t in types[:2]
    )
    places = {"A": a, "B": b.swapaxes(1, 2)}
    if is_sparse(builtin):
        places["A"] = a[:, :, ::2] // [1, 2]
        places["B"] = inputs(types[1], per_lane // 2).swapaxes(1, 2)
        places["K"] = a[:, :, ::4] // [1, bits_of(types[0])] + [0, abid * per_lane]
    same_result = {16: "mfma_f32_16x16x4f32", 32: "mfma_f32_32x32x2f32"}[m]
    return places | {"D": tabulated_places(same_result, "gfx942")["D"]}


def check_product(target, builtin, types, places, options=(), a_as_read=None):
    """`a_as_read` says where the instruction finds A, if not where it is put."""
    random, unit = np.random.default_rng(0), probe(target)
    values = [
        small_integers(random, t, places[x].shape[:-1]) for t, x in zip(types, "ABD", strict=True)
    ]
    registers = [unit.pack(v, t, places[x]) for v, t, x in zip(values, types, "ABD", strict=True)]
    a, b, c = values
    if is_sparse(builtin):
        nibbles = random.choice(LEGAL_NIBBLES, places["K"].shape[:-1])
        registers.append(unit.pack(nibbles, "nibble", places["K"]))
        a = expand(a, nibbles)
    if a_as_read is not None:
        a = unpack(registers[0], types[0], a_as_read)
    d = unit.run(builtin, *registers, options=options)
    np.testing.assert_array_equal(unpack(d, types[2], places["D"]), a @ b + c, builtin)


@pytest.mark.parametrize("target", [*TARGETS, "gfx1200"])
def test_a_target_has_the_builtins_that_clang_compiles_for_it(target):
    compiled = {name for name in amd_builtins() if amd_mnemonic(name, target)}
    left_out = re.compile("_4x4x|iu4|_w64")
    assert set(builtins_of(target)) == {name for name in compiled if not left_out.search(name)}


@pytest.mark.parametrize("target", TARGETS)
def test_lane_maps_match_the_vendors(target):
    for builtin in builtins_of(target):
        if "f8f6f4" in builtin:
            continue
        types = types_of(builtin, target)
        if TARGETS_OF[builtin] == ("gfx950",):
            places = gfx950_places(builtin, types)
        else:
            places = tabulated_places(builtin, target.replace("gfx950", "gfx942"))
        check_product(target, builtin, types, places, (1, 1) if "iu8" in builtin else ())


@pytest.mark.parametrize("target", ["gfx908", "gfx90a", "gfx942"])
def test_broadcasts_of_a_match_the_vendors(target):
    for builtin in filter(lambda name: not is_sparse(name), builtins_of(target)):
        places = tabulated_places(builtin, target)
        for cbsz in range(1, len(places["A"]).bit_length()):
            for abid in range(1 << cbsz):
                read = tabulated_places(builtin, target, cbsz=cbsz, abid=abid)["A"]
                check_product(
                    target, builtin, types_of(builtin, target), places, (cbsz, abid), read
                )


def test_index_sets_match_the_vendors():
    for builtin in filter(is_sparse, builtins_of("gfx942")):
        types = types_of(builtin, "gfx942")
        for cbsz, abid in itertools.product((0, 1), range(bits_of(types[0]) // 4)):
            places = tabulated_places(builtin, "gfx942", cbsz=cbsz, abid=abid)
            check_product("gfx942", builtin, types, places, (cbsz, abid))


def test_a_wide_16_bit_product_has_two_index_sets():
    builtin, types = "smfmac_f32_32x32x32_bf16", ("bf16", "bf16", "f32")
    check_product("gfx950", builtin, types, gfx950_places(builtin, types, abid=1), (0, 1))


@pytest.mark.parametrize("shape", ["16x16x128", "32x32x64"])
def test_f8f6f4_multiplies_any_two_formats(shape):
    builtin = f"mfma_scale_f32_{shape}_f8f6f4"
    for a, b in itertools.product(range(len(F8F6F4)), repeat=2):
        types = (F8F6F4[a], F8F6F4[b], "f32")
        check_product("gfx950", builtin, types, gfx950_places(builtin, types), (a, b, *UNIT_SCALES))


@pytest.mark.parametrize("m", [16, 32])
@pytest.mark.parametrize("code", [0, 4])
def test_a_lane_scales_one_block_of_its_row_and_column(m, code):
    """One word serves as both scale operands, of which A takes byte 1 and B byte 3."""
    builtin, types = f"mfma_scale_f32_{m}x{m}x{2048 // m}_f8f6f4", (F8F6F4[code],) * 2
    statement = re.sub(r"options\[[35]\]", "index", call(builtin))
    random, unit = np.random.default_rng(0), Probe("gfx950", {builtin: statement})
    places = gfx950_places(builtin, types)
    a, b = (small_integers(random, types[0], places[x].shape[:-1]) for x in "AB")
    scales = unit.zeros()
    scales[:, :4] = random.integers(125, 130, (64, 4))
    registers = unit.pack(a, types[0], places["A"]), unit.pack(b, types[1], places["B"])
    d = unit.run(builtin, *registers, index=scales, options=(code, code, 1, 0, 3))

    def factors(byte):
        return np.repeat(2.0 ** (scales[:, byte].reshape(-1, m) - 127.0), 32, axis=0)

    expected = (a * factors(1).T) @ (b * factors(3))
    np.testing.assert_array_equal(unpack(d, "f32", places["D"]), expected)


@pytest.mark.parametrize("builtin", [name for name in TARGETS_OF if "iu8" in name])
def test_each_integer_operand_has_its_own_sign(builtin):
    places = tabulated_places(builtin, "gfx1201")
    check_product("gfx1201", builtin, ("u8", "s8", "s32"), places, (0, 1))
    check_product("gfx1201", builtin, ("s8", "u8", "s32"), places, (1, 0))


def first_result(target, builtin, a, b, types=None, options=(), a_at=(0, 0), b_at=(0, 0)):
    """D[0][0] when A and B each have one value, at a lane's element. Every index is 0x4."""
    unit, types = probe(target), types or types_of(builtin, target)
    a, b = (
        unit.pack([value], dtype, np.array([[lane, element * bits_of(dtype)]]))
        for value, dtype, (lane, element) in zip((a, b), types, (a_at, b_at), strict=False)
    )
    d = unit.run(builtin, a, b, index=unit.zeros() + 0x44, options=options)
    return unpack(d, types[2], np.zeros((1, 2), int)).item()


# Lane / 16 and element, of A and of the B that it meets, from a probe of a real gfx950.
@pytest.mark.parametrize(
    ("builtin", "a_at", "b_at"),
    [
        ("smfmac_f32_16x16x64_f16", (0, 0), (0, 0)),
        ("smfmac_f32_16x16x64_f16", (0, 2), (0, 4)),
        ("smfmac_f32_16x16x64_f16", (0, 4), (1, 0)),
        ("smfmac_f32_16x16x64_f16", (1, 0), (2, 0)),
        ("smfmac_f32_16x16x64_f16", (2, 0), (0, 8)),
        ("smfmac_f32_16x16x64_f16", (3, 7), (3, 13)),
        ("smfmac_f32_16x16x128_fp8_fp8", (0, 8), (1, 0)),
        ("smfmac_f32_16x16x128_fp8_fp8", (1, 0), (2, 0)),
        ("smfmac_f32_16x16x128_fp8_fp8", (2, 0), (0, 16)),
        ("smfmac_f32_16x16x128_fp8_fp8", (3, 1), (2, 17)),
    ],
)
def test_gfx950_pairs_elements_as_hardware_does(builtin, a_at, b_at):
    a_at, b_at = ((16 * group, element) for group, element in (a_at, b_at))
    assert first_result("gfx950", builtin, 2, 3, a_at=a_at, b_at=b_at) == 6


@pytest.mark.parametrize(
    ("target", "builtin", "dtype", "options"),
    [
        ("gfx942", "mfma_f32_16x16x32_fp8_fp8", "e4m3fnuz", ()),
        ("gfx942", "mfma_f32_16x16x32_bf8_bf8", "e5m2fnuz", ()),
        *(
            ("gfx950", "mfma_scale_f32_16x16x128_f8f6f4", F8F6F4[code], (code, code, *UNIT_SCALES))
            for code in (2, 3, 4)
        ),
    ],
)
def test_every_value_of_a_narrow_type_is_read(target, builtin, dtype, options):
    unit = probe(target)
    one = unit.pack([1], dtype, np.zeros((1, 2), int))
    for codes in np.arange(1 << bits_of(dtype), dtype=np.uint8).reshape(-1, 16):
        b = unit.zeros()
        b[:16, 0] = codes
        first_row = unit.run(builtin, one, b, options=options).view(np.float32)[:16, 0]
        np.testing.assert_array_equal(first_row, codes.view(DTYPES[dtype]).astype(np.float32))


@pytest.mark.parametrize(
    ("target", "builtin", "a", "b", "expected"),
    [
        ("gfx90a", "mfma_f32_16x16x16f16", 2.0**-15, 1, 0),
        ("gfx90a", "mfma_f32_16x16x16f16", 2.0**-14, 0.5, 2.0**-15),
        ("gfx90a", "mfma_f32_16x16x16bf16_1k", 2.0**-126, 0.5, 0),
        ("gfx90a", "mfma_f32_16x16x4f32", 2.0**-130, 1, 2.0**-130),
        ("gfx942", "mfma_f32_16x16x16f16", 2.0**-15, 1, 2.0**-15),
        ("gfx942", "mfma_f32_16x16x8_xf32", 1 + 2.0**-10 + 2.0**-11, 1, 1 + 2.0**-10),
        ("gfx942", "mfma_f64_16x16x4f64", 1 + 2.0**-50, 1, 1 + 2.0**-50),
    ],
)
def test_arithmetic(target, builtin, a, b, expected):
    assert first_result(target, builtin, a, b) == expected


@pytest.mark.parametrize(
    ("target", "builtin", "options", "message"),
    [
        ("gfx942", "mfma_f32_16x16x16f16", (1, 0), "cbsz 1 with abid 0 is illegal for 1 blocks"),
        ("gfx942", "mfma_f32_16x16x4f16", (1, 2), "cbsz 1 with abid 2 is illegal"),
        ("gfx942", "mfma_f32_16x16x4f16", (0, 0, 1), "blgp is 1, and only 0 is emulated"),
        ("gfx942", "smfmac_i32_16x16x64_i8", (0, 2), "abid 2 is out of range for 2 index sets"),
        ("gfx950", "smfmac_i32_16x16x128_i8", (0, 1), "abid 1 is out of range"),
        ("gfx950", "mfma_scale_f32_32x32x64_f8f6f4", (5, 0, 0, 0, 0, 0), "no format 5"),
        ("gfx950", "mfma_scale_f32_32x32x64_f8f6f4", (0, 0, 0, 0, 4, 127), "has no byte 4"),
        ("gfx1201", "wmma_i32_16x16x16_iu8_w32_gfx12", (1, 1, 1), "clamp is 1"),
    ],
)
def test_illegal_modifiers_are_reported(target, builtin, options, message):
    with pytest.raises(DriverError, match=f"hipErrorLaunchFailure: .*{message}"):
        probe(target).run(builtin, options=options)


@pytest.mark.parametrize("nibble", sorted(set(range(16)) - set(LEGAL_NIBBLES)))
def test_an_illegal_index_is_reported(nibble):
    unit = probe("gfx942")
    index = unit.zeros() + 0x44
    index[63, 0] = nibble << 4 | 0x4
    with pytest.raises(DriverError, match=r"nibble 1 of .* in lane 63 is illegal"):
        unit.run("smfmac_f32_16x16x32_f16", index=index)


@pytest.mark.parametrize(
    ("builtin", "target", "message"),
    [
        ("mfma_f32_16x16x8bf16", "gfx942", "gfx942 lacks mfma_f32_16x16x8bf16"),
        ("mfma_f32_16x16x4f32", "sm_90", "sm_90 lacks"),
        ("mfma_f32_4x4x1f32", "gfx942", "not an emulated builtin"),
    ],
)
def test_an_absent_builtin_is_refused(builtin, target, message):
    with pytest.raises(InstructionError, match=message):
        translate(f"__builtin_amdgcn_{builtin}(a, b, c, 0, 0, 0);", PROCESSORS[target])


def test_an_argument_of_the_wrong_size_is_refused():
    statement = "__builtin_amdgcn_mfma_f32_16x16x4f32(0.0, 0.0f, Vector<float, 4>{}, 0, 0, 0);"
    with pytest.raises(BuildError, match="A of mfma_f32_16x16x4f32 has 4 bytes"):
        Probe("gfx942", {"wrong": statement}).run("wrong")


def test_lanes_must_agree_on_the_modifiers():
    statement = (
        "__builtin_amdgcn_mfma_f32_32x32x1f32(0, 0, Vector<float, 32>{}, 1, lane_index() / 63, 0);"
    )
    with pytest.raises(DriverError, match="lanes 0 and 63 execute different"):
        Probe("gfx942", {"divergent": statement}).run("divergent")
