"""`jax-mma info`: the device, the toolchain, and what is supported on what evidence."""

import argparse
import platform
from collections import Counter
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp

from jax_mma import compat, isa, settings
from jax_mma.compiler import clang, nvrtc
from jax_mma.isa.instruction import Instruction
from jax_mma.isa.target import TARGETS, Target
from jax_mma.plan.evidence import describe_evidence
from jax_mma.runtime.cpu import supported_instruction_sets
from jax_mma.runtime.device import current_device, current_stand_in
from jax_mma.support import support_table


def run(arguments: argparse.Namespace) -> None:
    target = current_device().target
    print(describe_environment())
    print(_line("cache", str(settings.cache_directory())))
    if target.name not in TARGETS:
        print(f"\njax_mma has no kernels for {target}, so XLA runs every product.")
        return
    for family, count in Counter(each.family for each in instructions_of(target)).items():
        print(_line(family, f"{count} instructions, {describe_evidence(family, target.name)}"))
    if target.vendor == "cpu":
        print(_line("evidence", "the tests run the CPU kernel itself, with no emulation"))
    else:
        print(_line("guard", "every kernel proves itself on this device before its first use"))
        if not compat.SCAN_READS_IN_PLACE:
            flag = f"XLA_FLAGS=--{compat.SCAN_FLAG}=true"
            print(_line("scan", f"this JAX copies each layer's weights unless you set {flag}"))
    print(f"\n{support_table([target.name])}")
    print("\n`jax-mma check` proves the kernels on this device.")


def describe_environment() -> str:
    """What a bug report needs. It has no host or user name."""
    device: Any = jnp.zeros(()).device
    target = current_device().target
    kind = f"emulator on the {device.device_kind}" if current_stand_in() else device.device_kind
    sms = f", {target.sms} SMs" if target.vendor != "cpu" else ""
    facts = {
        "jax_mma": _installed_version("jax-mma"),
        "jax": f"{jax.__version__}, jaxlib {_installed_version('jaxlib')}",
        "python": f"{platform.python_version()} on {platform.platform()}",
        "runtime": " ".join(device.client.platform_version.split()),
        "device": f"{kind}, {len(device.client.local_devices())} local",
        "target": f"{target}{sms}",
        "NVRTC": _compiler("nvidia", target),
        "clang": _compiler("amd", target),
        "CPU kernel": ", ".join(supported_instruction_sets()) or "missing; install jax_mma again",
    }
    return "\n".join(_line(*fact) for fact in facts.items())


def instructions_of(target: Target) -> list[Instruction]:
    """Unlike `isa.instructions`, it takes a GPU that the catalog does not know."""
    return [each for each in isa.instructions() if target.name in each.targets]


def _line(name: str, value: str) -> str:
    return f"{name + ':':12}{value}"


def _installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _compiler(vendor: str, target: Target) -> str:
    needed = vendor == target.vendor
    try:
        if vendor == "amd":
            return clang.version(target)
        if needed:
            nvrtc.options(target)  # This raises if the version cannot compile for it.
        return "{}.{}".format(*nvrtc.version(target))
    except (RuntimeError, OSError) as error:
        return f"unusable: {error}" if needed else "missing, and not needed for this device"
