"""An H100 that is not there, and a model of its time."""

from typing import Any

import jax
from jax.experimental import topologies

MEMORY = 84_929_347_584
USABLE = int(0.75 * MEMORY)  # What JAX takes by default.
_BANDWIDTH, _KERNEL_SECONDS, _WAIT_SECONDS = 3.0e12, 3e-6, 20e-6
# The fields of XLA's `GpuDeviceInfoProto`, for the H100 SXM with 80 GB.
_DEVICE = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    **dict.fromkeys(("block_dim_limit_y", "block_dim_limit_z"), 2**16 - 1),
}


def devices(count: int) -> list[Any]:
    """Devices that XLA can compile for, and not run on."""
    jax.devices()  # This loads the CUDA plug-in, even if only the CPU is started.
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    description = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"gpu_device_info {{ {fields} }} dnn_version_info {{ major: 9 minor: 7 }} "
        "runtime_version { major: 12 minor: 8 }"
    )
    options: Any = {"target_config": description, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc(platform="cuda", **options).devices


def seconds(kernels: float, written: float, waits: float) -> float:
    """About as many bytes are read as written."""
    return kernels * _KERNEL_SECONDS + 2 * written / _BANDWIDTH + waits * _WAIT_SECONDS
