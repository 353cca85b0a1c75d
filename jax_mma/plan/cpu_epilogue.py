"""An epilogue in the form that the CPU kernel interprets, which csrc/cpu/steps.h defines."""

from typing import NamedTuple

from jax_mma.plan.problem import UP_SUM, Problem, Step, scaling_steps

# In the order of the kernel's enum Operation.
OPERATIONS = (
    *("sum", "term", "constant"),
    *("add", "sub", "mul", "div", "neg", "abs", "square", "integer_pow", "max", "min", "clamp"),
    *("exp", "logistic", "tanh", "erf", "erfc"),
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite"),
    *("and", "or", "not", "select_n", "convert_element_type"),
)
_MAX_STEPS = 64  # kMaxSteps
_MAX_TERMS = 12  # kMaxTerms


class KernelStep(NamedTuple):
    operation: int  # its place in OPERATIONS
    first: int = 0
    second: int = 0
    third: int = 0
    number: int = 0


def scale_terms_of_weights(problem: Problem) -> list[tuple[int, ...]]:
    """The terms that multiply the sums of the weight, or of each of a gate's two."""
    a, b = problem.a, problem.b
    if not a.is_paired:
        return [tuple(range(problem.scale_terms))]
    return [b.scale_terms + a.scale_terms, b.scale_terms + a.up_scale_terms]


def kernel_steps(problem: Problem) -> list[KernelStep] | None:
    """This is None if the kernel cannot run the epilogue.

    The kernel scales the sums by itself, because only it can repeat one that has overflowed. So
    these steps begin with the scaled sums, and lack all that the result does not need.
    """
    steps, scaled_sums = problem.epilogue, _places_of_scaled_sums(problem)
    needed = {len(steps) - 1}
    for place in reversed(range(len(steps))):
        if place in needed and place not in scaled_sums:
            needed.update(steps[place].arguments)
    places = sorted(needed)
    are_exact_sums = steps[0].type == "int32" and len(steps) == 1 and not problem.a.is_paired
    if not are_exact_sums and not all(_has_kernel_form(steps[place]) for place in places):
        return None
    if len(places) > _MAX_STEPS or len(problem.terms) > _MAX_TERMS:
        return None

    def translated(place: int) -> KernelStep:
        operation, value_type, arguments, number = steps[place]
        if place in scaled_sums:
            operation, arguments, number = "sum", (), scaled_sums[place]
        elif operation == "input":
            operation, number = "term", number - 1
        elif operation == "constant" and value_type == "bool":
            number = -number  # True has all its bits set.
        step = KernelStep(OPERATIONS.index(operation), *map(places.index, arguments))
        return step._replace(number=number)

    return [translated(place) for place in places]


def _has_kernel_form(step: Step) -> bool:
    return step.type in ("float32", "bool") and step.operation in ("input", *OPERATIONS)


def _places_of_scaled_sums(problem: Problem) -> dict[int, int]:
    """For each step that ends the scaling of a weight's sums, the number of that weight."""
    steps = problem.epilogue
    # The first weight's scaling follows the inputs of all scales, and the other's its own input.
    starts = [problem.scale_terms]
    starts += [
        place
        for place, step in enumerate(steps)
        if (step.operation, step.number) == ("input", UP_SUM)
    ]
    places = {}
    for weight, (start, own) in enumerate(
        zip(starts, scale_terms_of_weights(problem), strict=False)
    ):
        length = len(scaling_steps(len(own), steps[0].type)) - 1 - len(own)
        places[start + length if own or weight else 0] = weight
    return places
