"""What this machine can do at most, as far as NumPy shows it."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.common import seconds

_SIDE, _VALUES = 3072, 2**27


def flops() -> float:
    """Of a large float32 matrix product on all cores."""
    matrix = np.ones((_SIDE, _SIDE), np.float32)
    return 2 * _SIDE**3 / min(seconds(lambda: matrix @ matrix) for _ in range(5))


def bandwidth() -> float:
    """The bytes a second that all cores read from memory."""
    parts = np.array_split(np.ones(_VALUES, np.float32), os.cpu_count() or 1)
    with ThreadPoolExecutor() as pool:
        return 4 * _VALUES / min(seconds(lambda: list(pool.map(np.max, parts))) for _ in range(5))
