"""Prints the card and the software's versions. It fails unless JAX can use a GPU."""

import platform
import subprocess
import sys
from importlib.metadata import distributions

import jax

_FIELDS = "name,driver_version,memory.total,power.limit,clocks.max.sm,clocks.max.memory"
_PACKAGES = ("jax", "torch", "nvidia-cublas", "nvidia-cusparselt", "nvidia-cuda-")


def main() -> None:
    versions = {f"{each.name} {each.version}" for each in distributions()}
    print(", ".join(sorted(each for each in versions if each.startswith(_PACKAGES))))
    print(f"Python {platform.python_version()} on {platform.platform()}", flush=True)
    if "--emulate" not in sys.argv:
        [device, *_] = jax.devices("gpu")
        print(f"JAX has {device.device_kind} with {device.core_count} cores", flush=True)
        subprocess.run(["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv"], check=False)


if __name__ == "__main__":
    main()
