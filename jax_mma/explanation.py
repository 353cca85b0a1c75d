"""What `explain` returns, and how it is read from the traced call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from jax_mma import compat
from jax_mma.ops.call import Source, choose, multiply_in_jax, multiply_with
from jax_mma.ops.primitive import matmul_p
from jax_mma.ops.spec import PASS_PREFIX, Spec
from jax_mma.plan.config import Config, GpuConfig
from jax_mma.plan.evidence import describe_evidence
from jax_mma.plan.select import Ranking
from jax_mma.runtime.device import Device, with_vectors

_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "pvary"}


@dataclass(frozen=True, repr=False)
class Explanation:
    """How one product would run. Printing it shows everything."""

    device: Device
    reason: str
    source: Source  # of the choice
    ranking: Ranking  # the chosen config and those after it; none if XLA runs
    passes: tuple[str, ...]  # what XLA does beside the kernel, such as a copy or padding

    @property
    def config(self) -> Config | None:
        return self.ranking[0] if self.ranking else None

    @property
    def target(self) -> str:
        return self.device.target.name

    @property
    def backend(self) -> str:
        return "mma" if self.ranking else "xla"

    @property
    def instruction(self) -> str | None:
        return self.config.instruction.name if isinstance(self.config, GpuConfig) else None

    def compile(self) -> bytes:
        """The kernel's machine code. This needs the target's compiler, but no GPU."""
        if self.config is None:
            raise ValueError(
                f"There is no kernel to compile, since the product runs on XLA. {self.reason}"
            )
        if not isinstance(self.config, GpuConfig):
            raise ValueError("The CPU kernel was compiled when jax_mma was installed.")
        return Device(self.device.target).compile_best(self.ranking)[1]

    def __repr__(self) -> str:
        lines = [("backend", self.backend), ("target", self.target), ("reason", self.reason)]
        if self.config:
            lines += self.config.summary.items()
        if isinstance(self.config, GpuConfig):
            evidence = describe_evidence(self.config.instruction.family, self.target)
            if self.device.prover:
                evidence += "; it proves itself on this device before its first use"
            else:
                evidence += "; its first-use proof is skipped, since no such device is here"
            lines.append(("evidence", evidence))
        lines += [("extra pass", each) for each in self.passes]
        return "\n".join(f"{name + ':':13}{value}" for name, value in lines)


def explain_traced(call: Any, device: Device, without_primitive: str) -> Explanation:
    """Explains a call's closed jaxpr. It binds the primitive once, or not, for the reason given."""
    equation = next((each for each in call.eqns if each.primitive is matmul_p), None)
    if equation is None:
        passes = _passes(call.jaxpr, None, on_kernel=False)
        return Explanation(device, without_primitive, "pin", (), passes)

    spec: Spec = equation.params["spec"]
    if device.target.name == "cpu":
        device = with_vectors(device, spec.cpu_vectors)
    ranking: Ranking = ()
    reason: str | None = None
    source: Source = "model"

    def on_device(*leaves: jax.Array) -> jax.Array:
        nonlocal ranking, reason, source
        inputs = spec.inputs(leaves)
        ranking, reason, source = choose(spec, inputs, device)
        if not ranking:
            return multiply_in_jax(spec, device.target, inputs)
        if device.prover:
            # The compiler is here too, and may reject configs that spill.
            ranking = ranking[ranking.index(device.compile_best(ranking)[0]) :]
        return multiply_with(ranking[0], _stand_for_kernel, spec, inputs)

    lowered = jax.make_jaxpr(on_device)(*(each.aval for each in equation.invars))
    passes = _passes(call.jaxpr, lowered.jaxpr, on_kernel=bool(ranking))
    return Explanation(device, reason or _why_a_kernel(ranking[0]), source, ranking, passes)


def _why_a_kernel(config: Config) -> str:
    if isinstance(config, GpuConfig):
        return f"{config.target.name} has {config.instruction.name} for these types."
    return "The kernel for CPUs takes these types."


def _stand_for_kernel(buffers: dict[str, jax.Array], output: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.ffi.ffi_call("never_run", output)(*buffers.values())


def _passes(call: Any, lowered: Any, *, on_kernel: bool) -> tuple[str, ...]:
    """Describes everything in the call that moves data. `lowered` is the primitive's own jaxpr.

    Where XLA runs the product, all of it is XLA's work, and only copies of operands are listed.
    """
    # Changes to one array, which are described as "subject: change", are one pass.
    changes: dict[str, dict[str, None]] = {}
    for description, equation in _work(call, lowered, None):
        if on_kernel or (description and not description.startswith("the epilogue")):
            result = equation.outvars[0].aval.str_short()
            description = description or f"XLA computes {result} by {equation.primitive.name}"
            subject, _, change = description.partition(": ")
            changes.setdefault(subject, {})[change] = None
    return tuple(f"{subject}: {', '.join(own)}".rstrip(": ") for subject, own in changes.items())


def _work(jaxpr: Any, lowered: Any, outer: str | None) -> Iterator[tuple[str | None, Any]]:
    """The equations that move data, each after the description of its innermost pass, if any."""
    for equation in compat.live_equations(jaxpr):
        scopes = [each for each in compat.scopes_of(equation) if each.startswith(PASS_PREFIX)]
        description = scopes[-1].removeprefix(PASS_PREFIX) if scopes else outer
        if equation.primitive is matmul_p:
            yield from _work(lowered, None, None)
        elif called := compat.called_jaxpr(equation):
            yield from _work(called.jaxpr, lowered, description)
        elif _moves_data(equation):
            yield description, equation


def _moves_data(equation: Any) -> bool:
    name, result = equation.primitive.name, equation.outvars[0].aval
    # A scalar that is made or converted for the kernel is not worth a line.
    operands = [each.aval for each in equation.invars]
    is_scalar = not any(each.shape for each in (result, *operands))
    if name == "ffi_call" or is_scalar:
        return False
    if name == "transpose":
        moved = [axis for axis in equation.params["permutation"] if operands[0].shape[axis] != 1]
        return moved != sorted(moved)
    if name in _RESHAPES:
        return (result.size, result.dtype) != (operands[0].size, operands[0].dtype)
    return True
