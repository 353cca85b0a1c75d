"""How far each kernel family has been shown to be right on each target."""

from jax_mma.plan.config import Plan

# The devices on which the conformance suite has passed, by instruction family and target. Every
# kernel is also compiled for its target and run on the emulator.
RUN_ON: dict[tuple[str, str], tuple[str, ...]] = {}


def has_run_on_hardware(plan: Plan) -> bool:
    return bool(RUN_ON.get((plan.config.instruction.family, plan.target.name)))


def describe_evidence(plan: Plan) -> str:
    return describe_family(plan.config.instruction.family, plan.target.name)


def describe_family(family: str, target: str) -> str:
    if devices := RUN_ON.get((family, target)):
        return f"run on {', '.join(devices)}"
    return "compiled and emulated, not yet run on hardware"
