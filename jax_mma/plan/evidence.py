"""How far each kind of instruction has been shown to be right on each target."""

# The devices on which the conformance suite has passed, by instruction family and target. This is
# only reported. It never spares a kernel its first-use proof, since the kernel may have changed.
RUN_ON: dict[tuple[str, str], tuple[str, ...]] = {}


def describe_evidence(instruction_family: str, target: str) -> str:
    if devices := RUN_ON.get((instruction_family, target)):
        return f"run on {', '.join(devices)}"
    return "compiled and emulated, not yet run on hardware"
