"""Chooses among equal programs by timing them on the device, once."""

import contextlib
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from fljax.data import cache
from fljax.fingerprint import digest

_REPEATS = 3


def fastest(subject: str, candidates: Mapping[str, Callable[[], Any]], *arguments: Any) -> str:
    """The name of the candidate that runs fastest on these arguments. The cache remembers it.

    Args:
        subject: All that the answer depends on, with the device.
        candidates: Each lowers its program.
    """
    file = cache.folder() / f"fastest-{digest(f'{subject} {jax.__version__} {list(candidates)}')}"
    with contextlib.suppress(OSError, ValueError):  # A missing or damaged entry only costs time.
        if (name := file.read_text()) in candidates:
            return name
    with ThreadPoolExecutor() as pool:
        compiling = {name: pool.submit(lower().compile) for name, lower in candidates.items()}
    name = min(candidates, key=lambda name: _seconds(compiling[name].result, arguments))
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    return name


def _seconds(compiled: Callable[[], Any], arguments: Any) -> float:
    times = []
    try:
        for _ in range(_REPEATS):
            started = time.perf_counter()
            jax.block_until_ready(compiled()(*arguments))
            times.append(time.perf_counter() - started)
    except jax.errors.JaxRuntimeError:  # It may need more memory than the others.
        return float("inf")
    return min(times)
