"""Chooses among equal programs by timing them on the device, once."""

import contextlib
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from fljax.data import cache
from fljax.fingerprint import digest

_REPEATS = 3


class Trial(NamedTuple):
    """Programs that compute the same."""

    subject: str  # All that their times depend on, with the device.
    candidates: Mapping[str, Callable[[], Any]]  # Each lowers its program.
    arguments: tuple[Any, ...] = ()

    def seconds(self) -> dict[str, float]:
        """Of each candidate."""
        with ThreadPoolExecutor() as pool:
            compiling = {name: pool.submit(x().compile) for name, x in self.candidates.items()}
        return {name: _seconds(x.result, self.arguments) for name, x in compiling.items()}

    def fastest(self) -> str:
        """Its name. The cache remembers it."""
        subject = f"{self.subject} {jax.__version__} {list(self.candidates)}"
        file = cache.folder() / f"fastest-{digest(subject)}"
        with contextlib.suppress(OSError, ValueError):  # A lost or damaged entry only costs time.
            if (name := file.read_text()) in self.candidates:
                return name
        seconds = self.seconds()
        name = min(seconds, key=seconds.__getitem__)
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
