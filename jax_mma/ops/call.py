"""One device's share of a product: our kernel if one fits, else plain JAX."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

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
from jax_mma.plan.problem import Unsupported
from jax_mma.plan.select import rank
from jax_mma.runtime.cpu import call_cpu_kernel, instruction_set
from jax_mma.runtime.device import Device

# It takes the kernel's buffers by name, and the shape and type of its output.
KernelCall = Callable[[dict[str, jax.Array], jax.ShapeDtypeStruct], jax.Array]


def choose(spec: Spec, inputs: Inputs, target: Target) -> tuple[tuple[Config, ...], str | None]:
    """The ranking of our configs, or none and the reason why XLA runs the product.

    Raises ValueError if the caller insists on a kernel and none fits.
    """
    sizes = spec.labels.sizes(inputs).values()
    if any(isinstance(size, int) and size == 0 for size in sizes):
        return (), "There is nothing to multiply."
    # A sparse product has dense gradients, which the CPU leaves to XLA.
    insists = spec.needs_kernel and not (spec.backward and target.name == "cpu")
    if target.name == "cpu":
        target = replace(target, vectors=instruction_set(spec.cpu_vectors))
    try:
        if not all(isinstance(size, int) for size in sizes):
            raise Unsupported("a kernel is planned for known sizes, and these are symbolic")
        problem, _, _ = flatten(*_for_kernels(spec, inputs))
        ranking = rank(problem, target, spec.instruction, spec.pin)
    except Unsupported as error:
        reason = str(error)
        if not insists:
            return (), f"{reason[0].upper()}{reason[1:]}."
        remedy = "Leave out `instruction`" if spec.instruction else 'Use backend="auto"'
        raise ValueError(
            f"Cannot multiply {inputs.a.dtype}{list(inputs.a.shape)} by "
            f"{inputs.b.dtype}{list(inputs.b.shape)} with jax_mma's kernels on {target}: {reason}. "
            f"{remedy} to let jax_mma choose."
        ) from None
    if not insists and (advantage := ranking[0].xla_is_faster_because):
        return (), f"XLA is faster, because {advantage}."
    return ranking, None


# Under jit, equal layers share one plan, and one copy of the binary in the program.
@partial(jax.jit, static_argnums=(0, 1))
def multiply_on_device(spec: Spec, device: Device, inputs: Inputs) -> jax.Array:
    ranking, _ = choose(spec, inputs, device.target)
    if ranking and device.target.vendor == "cpu":
        best: Any = ranking[0]
        return multiply_with(best, partial(call_cpu_kernel, best), spec, inputs)
    if ranking:
        config, binary = device.compile_best(ranking)
        if passes_proof(config, device, binary, insists=spec.needs_kernel):
            call = partial(device.call, config.launch(), binary)
            return multiply_with(config, call, spec, inputs)
    return spec.finish(contract(spec, inputs), inputs.terms)


def _for_kernels(spec: Spec, inputs: Inputs) -> tuple[Spec, Inputs]:
    scaled = isinstance(inputs.a, Quantized) or isinstance(inputs.b, Quantized)
    return outer_scales_as_terms(spec, inputs) if scaled else (spec, inputs)


def multiply_with(config: Config, call: KernelCall, spec: Spec, inputs: Inputs) -> jax.Array:
    """Calls the kernel, with whatever XLA has to do before and after it."""
    spec, inputs = _for_kernels(spec, inputs)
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
        with extra_pass("the epilogue is applied to the kernel's sums"):
            return spec.finish(result, inputs.terms)
    if result.dtype != spec.result_dtype:
        with extra_pass(f"the result is converted from {result.dtype} to {spec.result_dtype}"):
            return convert(result, spec.result_dtype)
    return result
