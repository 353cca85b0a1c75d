"""How far each kernel family has been shown to be right on each target."""

from jax_mma.plan.config import Plan

# The devices on which the conformance suite has passed, by instruction family and target. Every
# kernel is also compiled for its target and run on the emulator.
RUN_ON: dict[tuple[str, str], tuple[str, ...]] = {}


def _devices(plan: Plan) -> tuple[str, ...]:
    return RUN_ON.get((plan.config.instruction.family, plan.target.name), ())


def has_run_on_hardware(plan: Plan) -> bool:
    return bool(_devices(plan))


def describe_evidence(plan: Plan) -> str:
    if has_run_on_hardware(plan):
        return f"run on {', '.join(_devices(plan))}"
    return "compiled and emulated, not yet run on hardware"
