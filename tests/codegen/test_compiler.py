"""The disk cache, and compilers that are missing or too old."""

import errno
import os
import shlex
import stat
import struct
from dataclasses import replace

import jax
import pytest
from cuda.pathfinder import DynamicLibNotFoundError

import jax_mma
from jax_mma import settings
from jax_mma.compiler import binary, cache, clang, nvrtc
from jax_mma.compiler.render import render
from jax_mma.compiler.source import Compiled, KernelSource
from jax_mma.isa.target import TARGETS
from jax_mma.runtime import record
from jax_mma.runtime.device import Device

SOURCE = KernelSource("main", (("a.cuh", "header"),))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_MMA_CACHE_DIR", str(tmp_path / "kernels"))
    binary.binary_for.cache_clear()
    yield tmp_path / "kernels"
    binary.binary_for.cache_clear()


@pytest.fixture
def compilations(monkeypatch):
    done = []

    def compile(source, target):
        done.append(source)
        return Compiled(f"binary {len(done)}".encode(), "")

    monkeypatch.setattr(nvrtc, "compile", compile)
    return done


def in_a_new_process(source=SOURCE, target="sm_90"):
    binary.binary_for.cache_clear()
    return binary.binary_for(source, TARGETS[target]).code


def explained(target):
    x = jax.ShapeDtypeStruct((8, 64), "float16")
    return jax_mma.explain(x, x, transpose_b=True, target=target)


def compile_for(target):
    return explained(target).compile()


def test_a_binary_is_compiled_once_into_a_private_folder(folder, compilations):
    assert in_a_new_process() == in_a_new_process() == b"binary 1"
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]


def test_whatever_shapes_the_binary_is_in_the_key(compilations, monkeypatch):
    in_a_new_process()
    in_a_new_process(KernelSource("other", SOURCE.headers))
    in_a_new_process(KernelSource("main", (("a.cuh", "other"),)))
    in_a_new_process(target="sm_80")
    monkeypatch.setattr(nvrtc, "version", lambda _: (13, 99))
    assert in_a_new_process() == b"binary 5"


@pytest.mark.parametrize(
    "damage", [lambda entry: entry[:-1], lambda entry: entry[:-1] + b"!", lambda _: b""]
)
def test_a_damaged_entry_is_compiled_again(folder, compilations, damage):
    in_a_new_process()
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert in_a_new_process() == in_a_new_process() == b"binary 2"


def test_an_entry_that_another_user_wrote_is_not_run(folder, compilations, monkeypatch):
    in_a_new_process()
    if os.geteuid() == 0:
        os.chown(next(folder.iterdir()), 1, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.warns(UserWarning, match="another user.*JAX_MMA_CACHE_DIR"):
        assert in_a_new_process() == b"binary 2"


def test_a_read_only_disk_costs_only_time(compilations, monkeypatch):
    def refuse(*_, **__):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr("tempfile.mkstemp", refuse)
    with pytest.warns(UserWarning, match="Read-only file system.*JAX_MMA_CACHE_DIR"):
        assert in_a_new_process() == b"binary 1"


def test_a_missing_home_folder_costs_only_time(compilations, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    for name in ("JAX_MMA_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with pytest.warns(UserWarning, match="JAX_MMA_CACHE_DIR"):
        assert in_a_new_process() == b"binary 1"


def test_a_user_without_a_home_gets_no_folder_in_the_working_directory(monkeypatch):
    for name in ("JAX_MMA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert settings.cache_directory().is_absolute()


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for key in range(3):
        cache.write(bytes(1000), key)
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    cache.read(0), cache.read(2)
    # It is listed and then not found, like a file that another process has just renamed.
    (folder / "gone.jax_mma").symlink_to("nothing")
    cache.write(bytes(1000), 3)
    assert [cache.read(key) is not None for key in range(4)] == [True, False, True, True]


def test_missing_nvrtc(monkeypatch):
    def missing(name):
        raise DynamicLibNotFoundError(name)

    monkeypatch.setattr(nvrtc, "load_nvidia_dynamic_lib", missing)
    monkeypatch.setattr(nvrtc, "_wheel_for", lambda _: None)
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    with pytest.raises(RuntimeError, match=r"NVRTC, which was not found.*jax\[cuda13\]"):
        compile_for("sm_90")


@pytest.mark.parametrize(
    ("version", "target", "message"),
    [
        ((12, 4), "sm_90", r"12.5 or later, but found 12.4.*pip install"),
        ((12, 6), "sm_120", "needs NVRTC 12.8"),
        ((13, 0), "sm_70", r"CUDA 13 dropped sm_70.*jax\[cuda12\]"),
    ],
)
def test_an_nvrtc_that_cannot_build_for_the_target(monkeypatch, version, target, message):
    monkeypatch.setattr(nvrtc, "version", lambda _: version)
    with pytest.raises(RuntimeError, match=message):
        compile_for(target)


@pytest.mark.parametrize(
    ("plugin", "major"), [("jax_cuda12_plugin", 12), ("jax_cuda13_plugin", 13)]
)
def test_nvrtc_follows_jaxs_plugin_where_both_are_installed(monkeypatch, plugin, major):
    monkeypatch.setattr(nvrtc, "find_spec", lambda name: name == plugin)
    monkeypatch.setattr(nvrtc, "_wheel_for", nvrtc._wheel_for.__wrapped__)
    assert nvrtc.version(TARGETS["sm_90"])[0] == major
    assert nvrtc.version(TARGETS["sm_70"])[0] == 12


@pytest.mark.parametrize("target", [TARGETS["sm_70"], TARGETS["sm_90"]], ids=str)
def test_a_wheels_version_is_known_without_loading_it(monkeypatch, target):
    its_own = nvrtc._version_of(nvrtc._library(nvrtc._wheel_for(target)))
    monkeypatch.setattr(nvrtc, "_library", None)
    assert nvrtc.version(target) == its_own


def test_nvrtc_from_elsewhere_is_asked_for_its_version(monkeypatch):
    monkeypatch.setattr(nvrtc, "_wheel_for", lambda _: None)
    assert nvrtc.version(TARGETS["sm_90"]) == nvrtc._version_of(nvrtc._library(None)) >= (12, 5)


def test_missing_clang(monkeypatch, tmp_path):
    monkeypatch.setattr(clang, "find_spec", lambda _: None)
    with pytest.raises(RuntimeError, match=r"clang, which was not found.*ziglang"):
        compile_for("gfx942")
    monkeypatch.setenv("JAX_MMA_CLANG", str(tmp_path / "clang"))
    with pytest.raises(RuntimeError, match=r"Cannot run .*clang: No such file"):
        compile_for("gfx942")


def test_clang_can_be_named_by_a_relative_path(monkeypatch, tmp_path):
    expected = clang.compile(KernelSource("", ()), TARGETS["gfx942"]).binary
    (tmp_path / "bin").mkdir()
    for name in ("clang", "ld.lld"):
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\n{shlex.join(clang._tool(name))} "$@"')
        (tmp_path / "bin" / name).chmod(0o700)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_MMA_CLANG", "bin/clang")
    assert clang.compile(KernelSource("", ()), TARGETS["gfx942"]).binary == expected


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950", "gfx1201"])
def test_an_amd_code_object_is_what_hip_loads_and_the_launcher_passes(target):
    config = explained(target).config
    text = clang.assembly(render(config), config.target)
    metadata = " ".join(text.partition(".amdgpu_metadata")[2].split())
    encoded = record.encode(config.launch(), b"", ["a", "b", "output"])
    size = struct.unpack_from("=8I", encoded)[-1]
    # HIP copies one entry of the launch's parameters for each argument that is listed here.
    assert f".args: - .offset: 0 .size: {size} .value_kind: by_value .group_segment" in metadata
    assert ".group_segment_fixed_size: 0 " in metadata
    # With no features after the chip's name, it loads in any XNACK and SRAM ECC mode.
    assert f"amdhsa.target: amdgcn-amd-amdhsa--{target} " in metadata


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_compile_error_shows_the_log(target):
    with pytest.raises(RuntimeError, match="a planted fault"):
        binary.binary_for(KernelSource("#error a planted fault\n", SOURCE.headers), TARGETS[target])


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_spill_is_reported_and_remembered(target):
    source = render(explained(target).config)
    escaping = "volatile int spilled[64]; spilled[parameters.schedule.m] = 0; Kernel::run("
    spilling = replace(source, main=source.main.replace("Kernel::run(", escaping))
    for _ in range(2):
        binary.binary_for.cache_clear()
        assert binary.binary_for(source, TARGETS[target]).spilled_bytes == 0
        assert binary.binary_for(spilling, TARGETS[target]).spilled_bytes >= 256


@pytest.mark.parametrize(("spills", "taken"), [([0, 0, 0], 0), ([8, 4, 0], 2), ([8, 4, 16], 1)])
def test_the_first_config_without_a_spill_is_taken(monkeypatch, spills, taken):
    ranking = list({render(each): each for each in explained("sm_80").ranking}.values())[:3]
    reported = dict(zip(map(render, ranking), spills, strict=True))

    def compile(source, target):
        return Compiled(source.digest.encode(), f"{reported[source]} bytes stack frame")

    monkeypatch.setattr(nvrtc, "compile", compile)
    for _ in range(2):  # The second time is that of a host which has them in its cache.
        binary.binary_for.cache_clear()
        config, code = Device(TARGETS["sm_80"]).compile_best(ranking)
        assert (config, code) == (ranking[taken], render(ranking[taken]).digest.encode())
        monkeypatch.setattr(nvrtc, "compile", None)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_kernel_refuses_parameters_in_another_order(monkeypatch, target):
    config = explained(target).config
    launch = config.launch()
    launch.parameters["a_batch"] = launch.parameters.pop("a_batch")
    monkeypatch.setattr(type(config), "launch", lambda _: launch)
    with pytest.raises(RuntimeError, match="static assertion failed"):
        binary.binary_for(render.__wrapped__(config), config.target)
