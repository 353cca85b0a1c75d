"""One device's share of a product: our kernel if one fits, else plain JAX."""

from dataclasses import dataclass, field
from functools import partial

import jax
from jax.sharding import NamedSharding

from jax_mma.arrays.convert import convert
from jax_mma.compiler.render import render
from jax_mma.isa.target import Target
from jax_mma.ops import reference
from jax_mma.ops.cpu_call import call_cpu_kernel, plan_for_cpu
from jax_mma.ops.finish import finish
from jax_mma.ops.flatten import Flat, flatten
from jax_mma.ops.kernel_call import call_kernel
from jax_mma.ops.proof import prove
from jax_mma.ops.spec import Inputs, Spec
from jax_mma.plan.config import Plan
from jax_mma.plan.cpu import CpuPlan
from jax_mma.plan.problem import Unsupported
from jax_mma.plan.select import select
from jax_mma.runtime.device import Device


@dataclass(frozen=True)
class Decision:
    reason: str
    plan: Plan | CpuPlan | None = None  # None for plain JAX
    flat: Flat | None = None
    passes: list[str] = field(default_factory=list)


def decide(spec: Spec, inputs: Inputs, target: Target) -> Decision:
    """Raises ValueError if the caller insists on a kernel and none fits."""
    options = spec.options
    sizes = spec.labels.sizes(inputs).values()
    if options.backend == "xla":
        return Decision('backend="xla" was asked for.')
    if any(isinstance(size, int) and size == 0 for size in sizes):
        return Decision("There is nothing to multiply.")
    insists = options.needs_kernel
    if options.backward and target.name == "cpu":
        insists = False  # a sparse product has dense gradients, which the CPU leaves to XLA
    plan: Plan | CpuPlan
    try:
        if not all(isinstance(size, int) for size in sizes):
            raise Unsupported("a kernel is planned for known sizes, and these are symbolic")
        if target.name == "cpu" and options.instruction is None:
            flat, plan = plan_for_cpu(spec, inputs)
        else:
            flat = flatten(spec, inputs)
            plan = select(flat.problem, target, options.instruction, options.tiling)
    except Unsupported as error:
        if not insists:
            reason = str(error)
            return Decision(f"{reason[0].upper()}{reason[1:]}.")
        remedy = "Leave out `instruction`" if options.instruction else 'Use backend="auto"'
        raise ValueError(
            f"Cannot multiply {inputs.a.dtype}{list(inputs.a.shape)} by "
            f"{inputs.b.dtype}{list(inputs.b.shape)} with jax_mma's kernels on {target}: {error}. "
            f"{remedy} to let jax_mma choose."
        ) from None
    if plan.xla_is_faster_because and not insists:
        return Decision(f"XLA is faster, because {plan.xla_is_faster_because}.")
    if isinstance(plan, CpuPlan):
        return Decision("The 2:4 kernel for CPUs takes these types.", plan, flat, flat.passes)

    problem = flat.problem
    forms = (plan.weight_form, plan.token_form)[:: 1 if plan.tiling.weight_is_a else -1]
    passes = flat.passes + [
        f"{name} is copied: {', '.join(changes)}"
        for name, operand, form in zip(flat.names, (problem.a, problem.b), forms, strict=True)
        if (changes := form.changes(operand, problem.depth))
    ]
    if plan.partial_results > 1:
        passes.append(
            f"{plan.partial_results} partial sums are added up, and then get the epilogue"
        )
    return Decision(
        f"{target} has {plan.config.instruction.name} for these types.", plan, flat, passes
    )


# Under jit, equal layers share one plan, and one copy of the binary in the program.
@partial(jax.jit, static_argnums=(0, 1))
def multiply_on_device(spec: Spec, device: Device, inputs: Inputs) -> jax.Array:
    decision = decide(spec, inputs, device.target)
    plan, flat = decision.plan, decision.flat
    if plan is None or flat is None:
        return multiply_in_jax(spec, inputs)
    if isinstance(plan, CpuPlan):
        return finish(spec, call_cpu_kernel(flat, plan), inputs.terms)
    binary = device.compile(render(plan.config, plan.target))
    prove(plan, device, binary)
    result = flat.restore(call_kernel(plan, device, binary, flat.inputs))
    if plan.partial_results > 1:
        return finish(spec, result, inputs.terms)
    return convert(result, spec.result_dtype)


def multiply_in_jax(spec: Spec, inputs: Inputs, sharding: NamedSharding | None = None) -> jax.Array:
    sums = reference.contract(
        spec.labels.subscripts, inputs.a, inputs.b, spec.sum_dtype, spec.options.precision, sharding
    )
    return finish(spec, sums, inputs.terms)
