"""One device's share of a product: our kernel if one fits, else plain JAX."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jax_mma.arrays.convert import convert
from jax_mma.arrays.quantized import Quantized
from jax_mma.isa.target import Target
from jax_mma.ops.flatten import flatten, kernel_buffers, output_of
from jax_mma.ops.proof import passes_proof
from jax_mma.ops.reference import contract
from jax_mma.ops.scales import outer_scales_as_terms
from jax_mma.ops.spec import Inputs, Spec, extra_pass
from jax_mma.plan.config import Config
from jax_mma.plan.problem import Problem, Unsupported
from jax_mma.plan.select import Ranking, rank, why_xla_is_faster
from jax_mma.runtime.cpu import call_cpu_kernel
from jax_mma.runtime.device import Device
from jax_mma.runtime.table import XLA, Entry, describe_choices, describe_problem

Source = Literal["model", "table", "pin"]

# It takes the kernel's buffers by name, and the shape and type of its output.
KernelCall = Callable[[dict[str, jax.Array], jax.ShapeDtypeStruct], jax.Array]


def problem_of(spec: Spec, inputs: Inputs, target: Target) -> Problem:
    """Raises Unsupported if the product is none that a kernel could take."""
    sizes = spec.labels.sizes(inputs).values()
    if not all(isinstance(size, int) for size in sizes):
        raise Unsupported("a kernel is planned for known sizes, and these are symbolic")
    if 0 in sizes:
        raise Unsupported("there is nothing to multiply")
    problems = []
    # Only shapes are wanted here, and no reshape or copy may enter the program.
    jax.eval_shape(
        lambda each: problems.append(flatten(*_for_kernels(spec, each, target))[0]), inputs
    )
    return problems[0]


def choose(spec: Spec, inputs: Inputs, device: Device) -> tuple[Ranking, str | None, Source]:
    """Our configs with the chosen one first, or none if XLA runs; the reason; and who decided.

    A pin comes before the tuning table, and the table before the cost model. Nothing is timed here,
    so all hosts that have one table agree. Raises ValueError if the caller insists on a kernel and
    none fits.
    """
    if spec.backend == "xla":
        return (), 'backend="xla" was asked for.', "pin"
    is_empty = any(isinstance(size, int) and size == 0 for size in inputs.a.shape + inputs.b.shape)
    # A sparse product has dense gradients, which the CPU leaves to XLA.
    insists = spec.needs_kernel and not (
        is_empty or (spec.backward and device.target.name == "cpu")
    )
    source: Source = "model" if spec.instruction is None and spec.pin is None else "pin"
    try:
        problem = problem_of(spec, inputs, device.target)
        ranking = rank(problem, device.target, spec.instruction, spec.pin or ())
    except Unsupported as error:
        reason = str(error)
        if not insists:
            return (), f"{reason[0].upper()}{reason[1:]}.", source
        remedy = "Leave out `instruction`" if spec.instruction else 'Use backend="auto"'
        raise ValueError(
            f"Cannot multiply {inputs.a.dtype}{list(inputs.a.shape)} by "
            f"{inputs.b.dtype}{list(inputs.b.shape)} with jax_mma's kernels on {device.target}: "
            f"{reason}. {remedy} to let jax_mma choose."
        ) from None
    if source == "pin":
        return ranking, None, source

    entry = spec.tuning and spec.tuning.entry_for(problem, device.target.name, device.kind)
    if entry and (tuned := _as_tuned(entry, ranking, insists)) is not None:
        return tuned, f"The tuning table chose this, from times on {entry.device_kind}.", "table"
    if not insists and (advantage := why_xla_is_faster(ranking[0])):
        return (), f"XLA is faster, because {advantage}.", source
    return ranking, None, source


def _as_tuned(entry: Entry, ranking: Ranking, insists: bool) -> Ranking | None:
    """The ranking that a table's entry asks for, or None if the entry cannot decide."""
    chosen = entry.chosen
    if chosen == XLA:
        if not insists:
            return ()
        kernels = [each for each in entry.timings if each.choices != XLA]
        if not kernels:
            return None
        chosen = min(kernels, key=lambda each: each.microseconds).choices
    for config in ranking:
        if config.choices == dict(chosen):
            return (config, *(other for other in ranking if other is not config))
    warnings.warn(
        f"The tuning table asks for {describe_choices(chosen)}, which no longer fits "
        f"{describe_problem(entry.problem)}, and is ignored. Tune again.",
        RuntimeWarning,
        stacklevel=1,
    )
    return None


# Under jit, equal layers share one plan, and one copy of the binary in the program.
@partial(jax.jit, static_argnums=(0, 1))
def multiply_on_device(spec: Spec, device: Device, inputs: Inputs) -> jax.Array:
    if spec.tuning is not None:
        spec.tuning.notice(spec, device, inputs)
    ranking, _, _ = choose(spec, inputs, device)
    if ranking and device.target.vendor == "cpu":
        best: Any = ranking[0]
        return multiply_with(best, partial(call_cpu_kernel, best), spec, inputs)
    if ranking:
        config, binary = device.compile_best(ranking)
        if passes_proof(config, device, binary, insists=spec.needs_kernel):
            call = partial(device.call, config.launch(), binary)
            return multiply_with(config, call, spec, inputs)
    return multiply_in_jax(spec, device.target, inputs)


def multiply_in_jax(spec: Spec, target: Target, inputs: Inputs) -> jax.Array:
    return spec.finish(
        inputs, *(contract(spec, each, target=target) for each in inputs.each_product)
    )


def _for_kernels(spec: Spec, inputs: Inputs, target: Target) -> tuple[Spec, Inputs]:
    scaled = isinstance(inputs.a, Quantized) or isinstance(inputs.b, Quantized)
    return outer_scales_as_terms(spec, inputs, target) if scaled else (spec, inputs)


def multiply_with(config: Config, call: KernelCall, spec: Spec, inputs: Inputs) -> jax.Array:
    """Calls the kernel, with whatever XLA has to do before and after it."""
    if config.splits_gate:
        alone, device = replace(spec.sums_only, backend="mma", tuning=None), Device(config.target)
        sums = [multiply_on_device(alone, device, each) for each in inputs.each_product]
        with extra_pass("the epilogue is applied to the kernel's sums"):
            return spec.finish(inputs, *sums)

    unscaled = spec, inputs
    spec, inputs = _for_kernels(spec, inputs, config.target)
    problem, flat_inputs, restore = flatten(spec, inputs)
    kernel_problem, count = config.kernel_problem, config.partial_outputs
    outputs = call(kernel_buffers(config, flat_inputs), output_of(config))
    with extra_pass(f"{count} partial sums are added up"):
        # They are added one by one, because XLA may reorder a reduction.
        output = reduce(jnp.add, jnp.split(outputs, count)) if count > 1 else outputs
    with extra_pass("the sums are transposed"):
        transposed = kernel_problem.output_m_major != config.problem.output_m_major
        output = output.mT if transposed else output
    result = restore(output)

    if kernel_problem.epilogue != problem.epilogue:
        if kernel_problem.scale_terms:
            spec, inputs = unscaled
        with extra_pass("the epilogue is applied to the kernel's sums"):
            return spec.finish(inputs, result)
    if result.dtype != spec.result_dtype:
        with extra_pass(f"the result is converted from {result.dtype} to {spec.result_dtype}"):
            return convert(result, spec.result_dtype)
    return result
