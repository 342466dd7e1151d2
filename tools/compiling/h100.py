"""H100s that XLA's GPU compiler can target on a machine without a GPU. Nothing can run on them."""

import importlib.util

from jax.experimental import topologies

from cdfsl_jax.errors import require

_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
}


def devices(count: int, memory: int) -> list:
    require(
        importlib.util.find_spec("jax_cuda13_plugin"),
        "Compiling for a GPU needs XLA's CUDA plugin: pip install '.[compile]', on Linux.",
    )
    fields = " ".join(f"{name}: {value}" for name, value in (_DEVICE | {"device_memory_size": memory}).items())
    target = f"""
        platform_name: "CUDA"
        device_description_str: "H100"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{ {fields} cuda_compute_capability {{ major: 9 }} }}
    """
    return topologies.get_topology_desc("h100", "cuda", target_config=target, topology=f"1x1x{count}").devices
