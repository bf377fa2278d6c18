"""The clock, this machine's name, and what it can do at most."""

import os
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SIDE, _VALUES = 3072, 2**27


def seconds(work: Callable[[], Any]) -> float:
    """Until the arrays that it returns are ready."""
    started = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - started


def describe() -> str:
    """The processor and the versions."""
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return (
        f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, jax {jax.__version__}"
    )


def flops() -> float:
    """Of a large float32 matrix product on all cores."""
    matrix = jnp.ones((_SIDE, _SIDE), jnp.float32)
    return 2 * _SIDE**3 / min(seconds(lambda: matrix @ matrix) for _ in range(5))


def bandwidth() -> float:
    """The bytes a second that all cores read from memory."""
    parts = np.array_split(np.ones(_VALUES, np.float32), os.cpu_count() or 1)
    with ThreadPoolExecutor() as pool:
        return 4 * _VALUES / min(seconds(lambda: list(pool.map(np.max, parts))) for _ in range(5))
