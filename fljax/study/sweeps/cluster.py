"""A Dask cluster as the executor of a sweep."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import jax

from fljax.values import SettingError, require

_SECONDS_TO_CONNECT = 10


@contextlib.contextmanager
def dask_executor(scheduler: str) -> Iterator[Executor]:
    """Connects to a running scheduler, by its address or its file. It starts no cluster."""
    require(scheduler, "--dask is empty. Give the scheduler's address, as tcp://HOST:PORT.")
    try:
        from distributed import Client
    except ImportError:
        raise SettingError("--dask needs fljax's extra dask: pip install '.[dask]'.") from None
    file = Path(scheduler).expanduser()
    require(
        ":" in scheduler or file.is_file(),
        f"--dask={scheduler} is neither an address, as tcp://HOST:PORT, nor a scheduler's file.",
    )
    place: Any = {"scheduler_file": str(file)} if file.is_file() else {"address": scheduler}
    try:
        client = Client(**place, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SettingError(f"Cannot reach the Dask scheduler {scheduler}: {error}") from None
    jax.config.update(
        "jax_platforms", "cpu"
    )  # This process only plans, and leaves GPUs to workers.
    with client:
        yield client.get_executor(pure=False)
