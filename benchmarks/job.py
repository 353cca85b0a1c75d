"""What run.py asks of a worker. run.py itself imports no JAX, and so holds no GPU."""

from dataclasses import dataclass, field

from benchmarks.rows import Row

# The names of steps. Any other step of a row is a peer's.
SETUP, OURS, BASELINE = "setup", "ours", "jnp_bf16"
SLOW_STEP_SECONDS = 60  # to compile or search
IMPORT_SECONDS = 180  # a new machine's disk can be slow, and no row could do without the library

Errors = dict[str, str]  # by the step's name


@dataclass
class Job:
    rows: dict[Row, Errors]  # in order, each with the steps that ended an earlier worker
    emulate: bool
    planted_hang: str | None
    kernel_seconds: float
    start_errors: Errors = field(default_factory=dict)
