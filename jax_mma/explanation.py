"""What `explain` returns."""

from dataclasses import dataclass

from jax_mma.compiler.binary import binary_for
from jax_mma.compiler.render import render
from jax_mma.plan.config import Plan
from jax_mma.plan.cpu import CpuPlan
from jax_mma.plan.evidence import describe_evidence, has_run_on_hardware
from jax_mma.runtime.device import Device


@dataclass(frozen=True, repr=False)
class Explanation:
    """How one product would run. Printing it shows everything."""

    device: Device
    reason: str
    plan: Plan | CpuPlan | None
    passes: tuple[str, ...]  # what XLA does beside the kernel, such as a copy or padding

    @property
    def target(self) -> str:
        return self.device.target.name

    @property
    def backend(self) -> str:
        return "mma" if self.plan else "xla"

    @property
    def instruction(self) -> str | None:
        return self.plan.config.instruction.name if isinstance(self.plan, Plan) else None

    def compile(self) -> bytes:
        """The kernel's machine code. This needs the target's compiler, but no GPU."""
        if self.plan is None:
            raise ValueError(
                f"There is no kernel to compile, since the product runs on XLA. {self.reason}"
            )
        if isinstance(self.plan, CpuPlan):
            raise ValueError("The CPU kernel was compiled when jax_mma was installed.")
        return binary_for(render(self.plan.config, self.plan.target), self.plan.target)

    def __repr__(self) -> str:
        rows = [("backend", self.backend), ("target", self.target), ("reason", self.reason)]
        if isinstance(self.plan, CpuPlan):
            rows += [("vectors", self.plan.instruction_set.name), ("tile", self.plan.summary)]
        elif self.plan:
            evidence = describe_evidence(self.plan)
            if not has_run_on_hardware(self.plan):
                evidence += (
                    "; it proves itself on this device before its first use"
                    if self.device.prover
                    else "; its first-use proof is skipped, since no such device is here"
                )
            rows += [
                ("instruction", self.instruction or ""),
                ("tile", self.plan.summary),
                ("evidence", evidence),
            ]
        rows += [("extra pass", each) for each in self.passes]
        return "\n".join(f"{name + ':':13}{value}" for name, value in rows)
