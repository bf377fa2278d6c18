"""Several processes, usually on several machines, that run one experiment together.

All of them must call these functions in the same order. In a lone process they cost nothing.
"""

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from fljax import archive
from fljax.runtime import devices as hardware
from fljax.values import Count, Index, SettingError, conform, require

_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
_HEARTBEAT_SECONDS = 30  # Until a silent process counts as lost, and the others end.


class SharedError(SettingError):
    """A mistake that every process reports."""


def connect(
    coordinator: str,
    processes: int | None = None,
    process_id: int | None = None,
    *,
    devices: int | None = None,
    deterministic: bool = False,
) -> None:
    """Joins the other processes, after which each run uses the devices of all. Call it first.

    Args:
        coordinator: `HOST:PORT` of process 0, which listens on that address only. Or `slurm`, which
            takes everything from the job, gives each task one GPU, and listens on all interfaces.
        processes: How many there are.
        process_id: This one's number, from 0. Process 0 writes the results.
        devices: As in `Simulation`, whose value would come too late to make host devices.
        deterministic: As in `Simulation`.
    """
    if conform(coordinator, str, "coordinator").lower() == "slurm":
        require(
            processes is process_id is None, "coordinator=slurm takes no processes or process_id."
        )
        missing = [name for name in _SLURM if name not in os.environ]
        require(not missing, f"{', '.join(missing)} not set: start coordinator=slurm with srun.")
        place: dict[str, Any] = {"cluster_detection_method": "slurm"}
        # JAX takes the task's number as its GPU's, but `--gpus-per-task=1` shows it only its own.
        if re.fullmatch("[^,]+", os.environ.get("CUDA_VISIBLE_DEVICES", "")):
            place["local_device_ids"] = [0]
    else:
        place = _explicit(coordinator, processes, process_id)
    require(not hardware.has_started(), "JAX has started already. Call fljax.connect before that.")
    hardware.prepare(conform(devices, Count | None, "devices"), deterministic=deterministic)
    # That service would swallow SIGTERM, on which a run saves itself.
    jax.config.update("jax_enable_preemption_service", False)
    # Only process 0 writes to JAX's cache, so at a second start it would skip its share of the
    # autotuning, for which the others wait.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(**place, heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)


def _explicit(address: str, processes: Any, process_id: Any) -> dict[str, Any]:
    port = re.fullmatch(r"\S+:(\d+)", address)
    require(
        port and 0 < int(port[1]) < 2**16,
        f"coordinator must be HOST:PORT or slurm, not {address!r}.",
    )
    require(
        None not in (processes, process_id), "coordinator=HOST:PORT needs processes and process_id."
    )
    count, number = conform(processes, Count, "processes"), conform(process_id, Index, "process_id")
    require(number < count, f"process_id={number} is not below processes={count}.")
    return {
        "coordinator_address": address,
        "num_processes": count,
        "process_id": number,
        # By default JAX listens on every interface, and asks a cloud's metadata server who it is.
        "coordinator_bind_address": address,
        "cluster_detection_method": "deactivate",
    }


def are_several() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def is_first() -> bool:
    """Whether this is the process that writes and prints."""
    return not are_several() or jax.process_index() == 0


@contextlib.contextmanager
def together() -> Iterator[None]:
    """A mistake that any process meets in the block is raised in all, so that none waits."""
    message = ""
    try:
        yield
    except SettingError as error:
        if not are_several():
            raise
        message = str(error)
    messages = _gather(message) if are_several() else []
    for number, text in enumerate(messages):
        if text:
            raise SharedError(text if len(set(messages)) == 1 else f"Process {number}: {text}")


def require_same(settings: Callable[[], Mapping[str, Any]]) -> None:
    """Refuses processes that were started with other settings or data."""
    if not are_several():
        return
    lines = "\n".join(
        f"{name} is {value!s}".replace("\n", " ") for name, value in settings().items()
    )
    first, *others = (text.splitlines() for text in _gather(lines))
    for number, other in enumerate(others, 1):
        for ours, theirs in zip(first, other, strict=False):
            if ours != theirs:
                raise SharedError(
                    f"In process 0, {ours}; in process {number}, {theirs}. Give all the same "
                    "flags, data and version of fljax."
                )


def from_first(read: Callable[[], archive.Arrays]) -> archive.Arrays:
    """Calls `read` in the first process only, and gives all its arrays. They need share no disk."""
    if not are_several():
        return read()
    stream = io.BytesIO()
    with together():
        if is_first():
            archive.write(stream, read())
    size = first_number(stream.tell())
    content = np.frombuffer(stream.getvalue().ljust(size + -size % 4), np.uint32)
    return archive.read_stream(io.BytesIO(multihost_utils.broadcast_one_to_all(content).tobytes()))


def first_number(number: int) -> int:
    """The first process's value of a choice on which all must agree."""
    if not are_several():
        return number
    halves = multihost_utils.broadcast_one_to_all(np.array([number], np.uint64).view(np.uint32))
    return int(np.asarray(halves).view(np.uint64)[0])


def _gather(text: str) -> list[str]:
    content = text.encode()
    size = multihost_utils.process_allgather(np.int32(len(content))).max() + 1
    rows = multihost_utils.process_allgather(np.frombuffer(content.ljust(size, b"\0"), np.uint8))
    return [row.tobytes().rstrip(b"\0").decode() for row in rows]
