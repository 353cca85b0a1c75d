"""The launcher turns every bad record, binary or driver into a Python exception."""

import os
import struct
import subprocess

import jax
import numpy as np
import pytest
from cuda.pathfinder import find_nvidia_header_directory

import jax_mma
from jax_mma.compiler.render import render
from jax_mma.runtime import record
from jax_mma.runtime.device import current_device
from tests.emulator import cta_count, emulate
from tests.support.backends import pinned_tile
from tests.support.oracle import assert_exact, f64, small_integers
from tests.support.paths import ROOT

HOST = ROOT / "csrc" / "host"
X = np.ones((8, 64), jax.numpy.bfloat16)
HEADER_BYTES = 64


def launch(edit=lambda record: record, binary=None, operands=(X, X), target="sm_90"):
    with emulate(target):
        device, config = current_device(), jax_mma.explain(X, X, transpose_b=True).config
    binary = binary or device.compile(render(config)).code
    encoded = edit(record.encode(config.launch(), binary, ["a", "b", "output"]))
    call = jax.ffi.ffi_call(device.call_name, jax.ShapeDtypeStruct((8, 8), X.dtype))
    return np.asarray(call(*operands, record=encoded, binary=binary))


def with_word(offset, value):
    return lambda record: record[:offset] + struct.pack("=I", value) + record[offset + 4 :]


def test_a_sound_record():
    assert np.all(launch() == 64)


@pytest.mark.parametrize(("cluster_m", "split_k", "ctas"), [(2, 1, 264), (1, 2, 280)])
def test_only_persistent_clusters_that_do_not_fit_are_dropped(random, cluster_m, split_k, ctas):
    """The plan counts on more SMs than the 132 that the emulated driver has."""
    x, w = small_integers(random, (2, 16)), small_integers(random, (16, 140 * 128 * cluster_m))
    before = cta_count()
    with emulate("sm_90", cores=400), pinned_tile(128, 16, cluster_m, split_k=split_k):
        assert jax_mma.explain(x, w).config.launch().ctas == 280
        assert_exact(jax_mma.matmul(x, w, backend="mma"), f64(x) @ f64(w))
    assert cta_count() - before == ctas


FIRST_MAP = HEADER_BYTES + 8  # after the result's pointer

FAULTS = {
    "cut short": {"edit": lambda record: record[:10]},
    "wrong length": {"edit": lambda record: record + b"\0"},
    "version 3 is unknown to this build; compile or export": {"edit": with_word(0, 3)},
    "parameter is too large": {"edit": with_word(28, 2**31)},
    "malformed launch record": {"edit": with_word(20, 2**32 - 1)},
    "outside the parameter": {"edit": with_word(HEADER_BYTES, 2**32 - 8)},
    "a buffer that the call lacks": {"edit": with_word(HEADER_BYTES + 4, 3)},
    "no tensor map has that swizzle": {"edit": with_word(FIRST_MAP + 12, 48)},
    "no tensor map has that element size": {"edit": with_word(FIRST_MAP + 8, 0)},
    "cuTensorMapEncodeTiled failed": {"edit": with_word(FIRST_MAP + 28, 257)},
    "larger than its buffer": {"operands": (X[:4], X)},
    "cuLaunchKernelEx failed": {"edit": with_word(4, 0)},
    "cuModuleLoadData failed": {"binary": b"a binary for another chip"},
    "hipModuleLoadData failed": {"binary": b"a binary for another chip", "target": "gfx942"},
    "AMD GPUs have no clusters": {"edit": with_word(12, 2), "target": "gfx942"},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_an_exception(message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jax_mma: .*{message}"):
        launch(**FAULTS[message])


@pytest.mark.parametrize(
    ("library", "message"),
    [("libnothing.so", "cannot open the GPU driver"), ("libm.so.6", "lacks cuGetErrorName")],
)
def test_a_missing_or_foreign_driver(library, message):
    import _jax_mma_launcher

    with pytest.raises(RuntimeError, match=message):
        _jax_mma_launcher.open_cuda_stand_in(library)


def compile_cpp(source, *flags):
    command = [
        os.environ.get("CXX", "c++"),
        "-std=c++20",
        f"-I{HOST}",
        "-xc++",
        "-",
        *map(str, flags),
    ]
    finished = subprocess.run(command, input=source, text=True, capture_output=True)
    assert finished.returncode == 0, finished.stderr


def test_our_declarations_match_cuda_h():
    constants = {
        "kFunctionMaxDynamicSharedBytes": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
        "kLaunchClusterDimension": "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION",
        "kInterleaveNone": "CU_TENSOR_MAP_INTERLEAVE_NONE",
        "kL2Promotion256Bytes": "CU_TENSOR_MAP_L2_PROMOTION_L2_256B",
        "kFillWithZeros": "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE",
        "kSwizzleNone": "CU_TENSOR_MAP_SWIZZLE_NONE",
        **{f"kSwizzle{size}": f"CU_TENSOR_MAP_SWIZZLE_{size}B" for size in (32, 64, 128)},
        **{f"kUint{bits}": f"CU_TENSOR_MAP_DATA_TYPE_UINT{bits}" for bits in (8, 16, 32, 64)},
    }
    members = {
        "grid": "gridDimX",
        "block": "blockDimX",
        "shared_bytes": "sharedMemBytes",
        "stream": "hStream",
        "attributes": "attrs",
        "attribute_count": "numAttrs",
    }
    functions = [
        line.split()[1]
        for line in (HOST / "cuda_api.h").read_text().splitlines()
        if line.startswith("using cu")
    ]
    checks = [
        *(f"int(ours::{ours}) == int({theirs})" for ours, theirs in constants.items()),
        *(
            f"offsetof(ours::LaunchConfig, {ours}) == offsetof(CUlaunchConfig, {theirs})"
            for ours, theirs in members.items()
        ),
        # This also fails if cuda.h renames a function to a versioned symbol.
        *(
            f"passes_alike((ours::{name}*)nullptr, (decltype(&{name}))nullptr)"
            for name in functions
        ),
        "sizeof(ours::LaunchAttribute) == sizeof(CUlaunchAttribute)",
        "offsetof(ours::LaunchAttribute, value) == offsetof(CUlaunchAttribute, value.clusterDim)",
        "sizeof(CUtensorMap) == 128",
    ]
    source = """
        #include <cstddef>
        #include "cuda_api.h"
        #include <cuda.h>
        namespace ours = jax_mma::cuda;
        template <class R, class... A, class S, class... B>
        constexpr bool passes_alike(R (*)(A...), S (*)(B...)) {
          return sizeof(R) == sizeof(S) && ((sizeof(A) == sizeof(B)) && ...);
        }
    """
    assert len(functions) == 8
    source += "".join(f"static_assert({check});\n" for check in checks)
    compile_cpp(source, "-fsyntax-only", f"-I{find_nvidia_header_directory('cudart')}")


def test_devices_load_and_launch_at_once_each_with_its_own_kernel_and_arguments(tmp_path):
    source = """
        #include <barrier>
        #include <cassert>
        #include <thread>
        #include "launcher.cc"
        using namespace jax_mma;
        constexpr int kDevices = 4;
        // No thread gets through a call until all are inside it.
        std::barrier<> together(kDevices);
        thread_local int loads;  // its address stands for the thread's device, kernel and buffer
        struct Lockstep : Driver {
          Device current_device() const override { return &loads; }
          Kernel load(std::string_view, const Record::Header&) const override {
            together.arrive_and_wait();
            return &++loads;
          }
          void encode(const Record::TensorMap&, void*, void*) const override {}
          void launch(Kernel kernel, const Record::Header&, void* bytes, Stream) const override {
            together.arrive_and_wait();
            assert(loads == 1 && kernel == &loads && *static_cast<void**>(bytes) == &loads);
          }
        };
        int main() {
          Launcher launcher(std::make_unique<Lockstep>());
          const Record record{.pointers = {{0, 0}}, .parameter = "01234567"};
          std::jthread threads[kDevices];
          for (std::jthread& thread : threads) {
            thread = std::jthread([&] {
              const Buffer buffers[] = {{&loads, 4}};
              for (int turn = 0; turn < 3; ++turn) launcher.launch(record, "", buffers, nullptr);
            });
          }
        }
    """
    compile_cpp(source, "-pthread", "-o", tmp_path / "lockstep")
    assert subprocess.run([tmp_path / "lockstep"], timeout=240).returncode == 0


@pytest.mark.sweep
def test_mutated_records_under_sanitizers(tmp_path):
    source = """
        #include <cstring>
        #include <iostream>
        #include <iterator>
        #include <random>
        #include "launcher.cc"
        #include "record.cc"
        using namespace jax_mma;
        struct Idle : Driver {
          Device current_device() const override { return nullptr; }
          Kernel load(std::string_view, const Record::Header&) const override { return nullptr; }
          void encode(const Record::TensorMap&, void*, void* map) const override {
            std::memset(map, 1, 128);
          }
          void launch(Kernel, const Record::Header&, void*, Stream) const override {}
        };
        int main() {
          const std::string sound(std::istreambuf_iterator<char>(std::cin), {});
          const Buffer buffers[3] = {{nullptr, 4096}, {nullptr, 4096}, {nullptr, 4096}};
          Launcher launcher(std::make_unique<Idle>());
          std::mt19937 random;
          int accepted = 0, refused = 0;
          for (int turn = 0; turn < 300000; ++turn) {
            const size_t cut = turn % 8 ? 0 : random() % sound.size();
            std::vector<char> bytes(sound.begin(), sound.end() - cut);
            for (int edits = 1 + turn % 3; edits--;) {
              bytes[random() % std::min<size_t>(bytes.size(), 180)] = random() >> turn % 32;
            }
            try {
              launcher.launch(Record::decode({bytes.data(), bytes.size()}), "", buffers, nullptr);
              ++accepted;
            } catch (const std::invalid_argument&) {
              ++refused;
            }
          }
          std::cout << accepted << " " << refused;
        }
    """
    compile_cpp(
        source,
        "-O1",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover",
        "-o",
        tmp_path / "fuzz",
    )
    config = jax_mma.explain(X, X, transpose_b=True, target="sm_90").config
    sound = record.encode(config.launch(), b"", ["a", "b", "output"])
    counts = subprocess.run(
        [tmp_path / "fuzz"], input=sound, capture_output=True, check=True
    ).stdout
    assert all(int(count) > 10_000 for count in counts.split())
