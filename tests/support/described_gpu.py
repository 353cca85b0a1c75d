"""H100s that exist only as a description, for which XLA's real CUDA compiler can compile."""

import os
import re
from functools import cache
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_binary_utility
from jax._src import xla_bridge
from jax.experimental import topologies

_H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.9
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 80000000000  memory_bandwidth: 3000000000000
}
platform_name: "CUDA"  device_description_str: "NVIDIA H100"
runtime_version { major: 13 }  dnn_version_info { major: 9 minor: 12 }
"""


@cache
def described_h100s():
    """Eight of them."""
    pytest.importorskip("jax_cuda13_plugin", reason="it needs JAX's CUDA plugin, as .ci/run adds")
    if os.environ.get("JAX_PLATFORMS") != "cpu":
        pytest.skip("describing a GPU needs JAX_PLATFORMS=cpu")
    xla_bridge._discover_and_register_pjrt_plugins()
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_H100, topology="1x1x8"
    ).devices


def compile_for_gpu(lowered, **options):
    toolkit = Path(find_nvidia_binary_utility("nvdisasm")).parents[1]
    return lowered.compile(
        {"xla_gpu_autotune_level": 0, "xla_gpu_cuda_data_dir": str(toolkit), **options}
    )


def operations(compiled):
    """The name and result type of every instruction in a compiled program, fused or not."""
    found = re.findall(
        r"^\s*(?:ROOT )?%\S+ = (\(.*?\)|\S+) ([\w-]+)\(", compiled.as_text(), re.MULTILINE
    )
    return [(name, re.sub(r"\{.*?\}", "", result)) for result, name in found]
