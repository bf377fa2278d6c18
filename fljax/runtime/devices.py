"""Starts JAX's devices, and tells their memory."""

import contextlib
import contextvars
import ctypes
import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil

from fljax.kernels.layout import for_any_device, on_cpu
from fljax.values import require

MAX_HOST_DEVICES = 256
_DEFAULT_HOST_DEVICES = 16
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _LARGEST_KEPT = -1, -3, 2**28
_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
# By default XLA aborts when a host device waits a minute for another, which a slow client causes.
_PATIENT_COLLECTIVES = " ".join(
    f"--xla_cpu_collective_call_{event}_timeout_seconds=86400"
    for event in ("warn_stuck", "terminate")
)

_absent: contextvars.ContextVar[tuple[tuple[Any, ...], int] | None] = contextvars.ContextVar(
    "absent", default=None
)


@contextlib.contextmanager
def as_if(accelerators: Sequence[Any], memory: int) -> Iterator[None]:
    """In the block, simulations are planned and traced for these devices, of so many bytes each.

    They need not be present: `Simulation.lower` takes those of `jax.experimental.topologies`.
    """
    token = _absent.set((tuple(accelerators), memory))
    try:
        with for_any_device(True):
            yield
    finally:
        _absent.reset(token)


def has_started() -> bool:
    """Whether JAX has made its devices. It says so only by refusing to change their number."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", count + 2)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def _keep_freed_memory() -> None:
    """glibc hands blocks of over 32 MB back at once, so each round would fault its memory in."""
    if platform.libc_ver()[0] == "glibc" and not any(x.startswith("MALLOC_") for x in os.environ):
        set_option = ctypes.CDLL(None).mallopt
        if set_option(_M_MMAP_THRESHOLD, _LARGEST_KEPT):  # Before 2.35 it refuses so much.
            set_option(_M_TRIM_THRESHOLD, _LARGEST_KEPT)


def cores() -> int:
    """Those that this process may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return count or 1


def prepare(wanted: int | None, *, deterministic: bool) -> None:
    """If JAX has not started, sets XLA's flags and gives a CPU a host device for each core."""
    flags = os.environ.get("XLA_FLAGS", "")
    if has_started():
        require(
            not deterministic or _DETERMINISTIC in flags or on_cpu(),
            f"It is too late for deterministic: JAX has started. Set XLA_FLAGS={_DETERMINISTIC}.",
        )
        return
    _keep_freed_memory()
    added = [_PATIENT_COLLECTIVES] * ("xla_cpu_collective_call" not in flags)
    added += [_DETERMINISTIC] * (deterministic and _DETERMINISTIC not in flags)
    os.environ["XLA_FLAGS"] = " ".join([flags, *added]).strip()
    if jax.config.values["jax_num_cpu_devices"] <= 0 and "host_platform_device_count" not in flags:
        count = max(min(wanted or 0, MAX_HOST_DEVICES), min(cores(), _DEFAULT_HOST_DEVICES))
        jax.config.update("jax_num_cpu_devices", count)
    _spare_a_thread(jax.config.values["jax_num_cpu_devices"])


def _spare_a_thread(host_devices: int) -> None:
    """Each host device takes one of XLA's threads, and queues small tasks for the others.

    With none left over, those pile up until the round ends, by gigabytes in a long one.
    """
    threads = int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or cores())
    if host_devices >= max(threads, 2):
        os.environ["PJRT_NPROC"] = str(host_devices + 1)


def choose(wanted: int | None, most: int) -> tuple[Any, ...]:
    """As many devices of each process as are wanted, or else all, up to about `most` in total."""
    absent = _absent.get()
    processes, found = jax.process_count(), absent[0] if absent else jax.devices()
    owned = [[d for d in found if d.process_index == index] for index in range(processes)]
    available = min(map(len, owned))
    remedy = f" To have up to {MAX_HOST_DEVICES}, set JAX_NUM_CPU_DEVICES before JAX starts."
    require(
        (wanted or 0) <= available,
        f"devices={wanted}, but JAX has {available}{' in a process' * (processes > 1)}."
        + remedy * on_cpu(),
    )
    each = wanted or min(available, -(-most // processes))
    return tuple(device for own in owned for device in own[:each])


def memory(devices: tuple[Any, ...]) -> tuple[int, int]:
    """The bytes of one of these devices: in all, and in use. Host devices share the machine's."""
    if absent := _absent.get():
        return absent[1], 0
    own = [device for device in devices if device.process_index == jax.process_index()]
    stats = own[0].memory_stats() or {}
    limit = stats.get("bytes_limit") or min(_host_limits()) // len(own)
    return limit, stats.get("bytes_in_use", 0)


def _host_limits() -> Iterator[int]:
    """The machine's bytes, and those that a container or a SLURM job may use of them."""
    yield psutil.virtual_memory().total
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if megabytes := per_node or per_cpu * cpus:
        yield megabytes * 2**20
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1 of control groups has a tree for each controller. A parent's limit holds too.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # It is not there, or says "max".
                yield int((_GROUPS / controllers / folder / name).read_text())
