"""Renders an epilogue's steps as C++."""

from jax_mma.plan.problem import F32_ONE_BITS, UP_SUM, Step, Steps, ValueType

CPP_TYPES = {"float32": "float", "float64": "double", "int32": "int32_t", "bool": "bool"}

_ANY_TYPE = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
}

_ANY_FLOAT = {
    **_ANY_TYPE,
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "is_finite": "is_finite({0})",
    "select_n": "{0} ? {2} : {1}",
}

# By the type of the last argument. Trigonometry and pow are absent because their slow paths need a
# stack. Integers wrap, as in JAX, which C++ promises only for unsigned ones.
_TEMPLATES: dict[ValueType, dict[str, str]] = {
    "float32": {
        **_ANY_FLOAT,
        "abs": "fabsf({0})",
        "sign": "{0} > 0 ? 1.0f : {0} < 0 ? -1.0f : {0}",
        "max": "arch::maximum({0}, {1})",
        "min": "arch::minimum({0}, {1})",
        "clamp": "arch::minimum(arch::maximum({0}, {1}), {2})",
        "floor": "floorf({0})",
        "ceil": "ceilf({0})",
        "round": "rintf({0})",
        "square": "{0} * {0}",
        "sqrt": "sqrtf({0})",
        "rsqrt": "rsqrtf({0})",
        "exp": "expf({0})",
        "exp2": "exp2f({0})",
        "expm1": "math::expm1({0})",
        "log": "logf({0})",
        "log1p": "math::log1p({0})",
        "logistic": "arch::logistic({0})",
        "tanh": "math::tanh({0})",
        "erf": "math::erf({0})",
        "erfc": "math::erfc({0})",
    },
    "float64": {
        **_ANY_FLOAT,
        "max": "{0} > {1} || {0} != {0} ? {0} : {1}",
        "min": "{0} < {1} || {0} != {0} ? {0} : {1}",
    },
    "int32": {
        **_ANY_TYPE,
        "add": "int32_t(uint32_t({0}) + uint32_t({1}))",
        "sub": "int32_t(uint32_t({0}) - uint32_t({1}))",
        "mul": "int32_t(uint32_t({0}) * uint32_t({1}))",
        "neg": "int32_t(0 - uint32_t({0}))",
        "abs": "{0} < 0 ? int32_t(0 - uint32_t({0})) : {0}",
        "max": "{0} > {1} ? {0} : {1}",
        "min": "{0} < {1} ? {0} : {1}",
        "select_n": "{0} ? {2} : {1}",
        "convert_element_type": "{type}({0})",
    },
    "bool": {
        "and": "{0} && {1}",
        "or": "{0} || {1}",
        "not": "!{0}",
        "convert_element_type": "{type}({0})",
    },
}

FLOAT_OPERATIONS = {*_TEMPLATES["float32"], *_TEMPLATES["bool"], "integer_pow"}

_MAX_EXPONENT = 16
_ONE = Step("constant", "float32", number=F32_ONE_BITS)


def can_render(step: Step, earlier: Steps) -> bool:
    argument_type = earlier[step.arguments[-1]].type
    if step.operation != "convert_element_type" and step.type not in (argument_type, "bool"):
        return False  # lax.mul with an out_dtype, say
    if step.operation == "integer_pow":
        return argument_type == "float32" and 0 < abs(step.number) <= _MAX_EXPONENT
    if step.operation == "select_n" and (
        len(step.arguments) != 3 or earlier[step.arguments[0]].type != "bool"
    ):
        return False
    return step.operation in _TEMPLATES[argument_type]


def statements(steps: Steps) -> list[str]:
    """The body of a function of `sum`, a gate's `up_sum`, and the array `terms`."""
    return [
        *(
            f"const {CPP_TYPES[step.type]} v{index} = {_value(step, steps)};"
            for index, step in enumerate(steps)
        ),
        f"return v{len(steps) - 1};",
    ]


def _value(step: Step, steps: Steps) -> str:
    names = [f"v{argument}" for argument in step.arguments]
    match step.operation:
        case "input" if step.number == UP_SUM:
            return "up_sum"
        case "input":
            return f"terms[{step.number - 1}]" if step.number else "sum"
        case "constant" if step.type == "bool":
            return "true" if step.number else "false"
        case "constant":
            bits = "uint64_t" if step.type == "float64" else "uint32_t"
            return f"arch::bit_cast<{CPP_TYPES[step.type]}>({bits}{{{step.number:#x}u}})"
        case "integer_pow":
            power = " * ".join(names * abs(step.number))
            return power if step.number > 0 else f"1.0f / ({power})"
        case "add" if (argument := _argument_of_one_plus_tanh(step, steps)) is not None:
            # The heart of GELU. This form takes a third of the instructions, and does not cancel.
            return f"2.0f * arch::logistic(2.0f * v{argument})"
    template = _TEMPLATES[steps[step.arguments[-1]].type][step.operation]
    return template.format(*names, type=CPP_TYPES[step.type])


def _argument_of_one_plus_tanh(addition: Step, steps: Steps) -> int | None:
    first, second = (steps[index] for index in addition.arguments)
    for one, other in ((first, second), (second, first)):
        if one == _ONE and other.operation == "tanh":
            return other.arguments[0]
    return None
