"""The number types that kernels know, by their NumPy names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NumberType:
    name: str
    short_name: str  # in instruction names
    cpp: str
    bits: int
    significant_bits: int
    integer: bool = False

    @property
    def stored(self) -> "NumberType":
        """The type of the arrays that hold it."""
        return F32 if self == TF32 else self

    def __str__(self) -> str:
        return self.name


F64 = NumberType("float64", "f64", "double", 64, 53)
F32 = NumberType("float32", "f32", "float", 32, 24)
TF32 = NumberType("tfloat32", "tf32", "float", 32, 11)  # how some instructions read float32
F16 = NumberType("float16", "f16", "f16", 16, 11)
BF16 = NumberType("bfloat16", "bf16", "bf16", 16, 8)
E4M3 = NumberType("float8_e4m3fn", "e4m3", "e4m3", 8, 4)
E5M2 = NumberType("float8_e5m2", "e5m2", "e5m2", 8, 3)
E4M3_FNUZ = NumberType("float8_e4m3fnuz", "e4m3fnuz", "e4m3_fnuz", 8, 4)
E5M2_FNUZ = NumberType("float8_e5m2fnuz", "e5m2fnuz", "e5m2_fnuz", 8, 3)
E8M0 = NumberType("float8_e8m0fnu", "e8m0", "e8m0", 8, 1)
E2M3 = NumberType("float6_e2m3fn", "e2m3", "e2m3", 6, 4)
E3M2 = NumberType("float6_e3m2fn", "e3m2", "e3m2", 6, 3)
E2M1 = NumberType("float4_e2m1fn", "e2m1", "e2m1", 4, 2)
S32 = NumberType("int32", "s32", "int32_t", 32, 31, integer=True)
S16 = NumberType("int16", "s16", "int16_t", 16, 15, integer=True)
S8 = NumberType("int8", "s8", "int8_t", 8, 7, integer=True)
U8 = NumberType("uint8", "u8", "uint8_t", 8, 8, integer=True)
S4 = NumberType("int4", "s4", "int4_t", 4, 3, integer=True)
U4 = NumberType("uint4", "u4", "uint4_t", 4, 4, integer=True)

OPERAND_TYPES = (
    F64,
    F32,
    F16,
    BF16,
    E4M3,
    E5M2,
    E4M3_FNUZ,
    E5M2_FNUZ,
    E2M3,
    E3M2,
    E2M1,
    S8,
    U8,
    S4,
    U4,
)
RESULT_TYPES = (F64, F32, F16, BF16, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, S32, S16, S8)
TERM_TYPES = (F64, F32, F16, BF16, E8M0, S32)  # of bias, c, alpha, beta and scales
GROUP_SCALE_TYPES = (*TERM_TYPES, E4M3)

BY_NAME = {each.name: each for each in OPERAND_TYPES + RESULT_TYPES + TERM_TYPES}
