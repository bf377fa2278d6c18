"""Where work runs: `shard_map` over the devices, and chunks of `vmap` within each."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fljax.kernels.layout import on_cpu
from fljax.kernels.rows import padded, put, put_one, take
from fljax.values import require

Program = Callable[[Any, Any], Any]

MAX_HOST_DEVICES = 256
_DEFAULT_HOST_DEVICES = 16
_ACCELERATOR_CHUNK = 64
_AXIS = "devices"
# By default XLA aborts when a host device waits a minute for another, which a slow client causes.
_PATIENT_COLLECTIVES = " ".join(
    f"--xla_cpu_collective_call_{event}_timeout_seconds=86400"
    for event in ("warn_stuck", "terminate")
)


class Jobs(NamedTuple):
    """The clients of one round."""

    inputs: Any  # A pytree with a row for each.
    roles: jax.Array  # Which program each runs.
    costs: jax.Array  # Each one's work, in any unit; devices get about equal sums.


def _start_devices(wanted: int | None) -> list[Any]:
    """Returns the devices to use. If JAX has not started, a CPU first gets one for each core."""
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_cpu_collective_call" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_PATIENT_COLLECTIVES}"
    chosen_by_user = (
        jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in flags
    )
    if not chosen_by_user:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        count = max(min(wanted or 0, MAX_HOST_DEVICES), min(cores or 1, _DEFAULT_HOST_DEVICES))
        with contextlib.suppress(RuntimeError):  # JAX has started, and keeps its devices.
            jax.config.update("jax_num_cpu_devices", count)
    devices = jax.devices()
    remedy = f" To have up to {MAX_HOST_DEVICES}, set JAX_NUM_CPU_DEVICES before JAX starts."
    require(
        (wanted or 0) <= len(devices),
        f"devices={wanted}, but JAX has {len(devices)}.{remedy if on_cpu() else ''}",
    )
    return devices


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices, and how many clients each trains at once. It changes only rounding."""

    devices: tuple[Any, ...]
    chunk_size: int

    @classmethod
    def start(cls, devices: int | None, chunk_size: int | None, *, most: int) -> Self:
        """Starts JAX. Unless `devices` says otherwise, it takes all of them, up to `most`."""
        chosen = _start_devices(devices)[: devices or most]
        return cls(tuple(chosen), chunk_size or (1 if on_cpu() else _ACCELERATOR_CHUNK))

    def require_memory(self, needed: int, settings: str) -> None:
        """Refuses more bytes than a device holds. Host devices share the machine's memory."""
        stats = self.devices[0].memory_stats() or {}
        limit = stats.get("bytes_limit") or psutil.virtual_memory().total // len(self.devices)
        require(
            needed <= limit,
            f"This run needs about {needed / 1e9:.1f} GB on each device, which has "
            f"{limit / 1e9:.1f} GB. Lower {settings}.",
        )

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (_AXIS,))

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def replicate(self, tree: Any) -> Any:
        """Inside a program, gives every device a whole copy."""
        return jax.lax.with_sharding_constraint(tree, self.replicated)

    def by_columns(self, tree: Any, axis: int = 1) -> Any:
        """Inside a program, divides this axis among the devices, in each leaf that has it."""

        def constrain(x: jax.Array) -> jax.Array:
            divided = x.ndim > axis and x.size
            spec = PartitionSpec(*[None] * axis, _AXIS) if divided else PartitionSpec()
            return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))

        return jax.tree.map(constrain, tree)

    def split(self, function: Program, shared: Any, rows: Any) -> Any:
        """Runs `function(shared, some_rows)` on each device's share of the rows, and joins them.

        The function must treat rows independently, and get all other arrays through `shared`.
        """
        return self.replicate(self._on_shares(function, shared, rows))

    def map_clients(
        self, programs: Sequence[Program], shared: Any, jobs: Jobs, *, like: Any
    ) -> Any:
        """Stacks `programs[role](shared, inputs)` for each job, in the order given.

        Under `vmap` every client would pay for every program and for the slowest client. So each
        device takes its clients role by role and largest first, in a traced number of chunks.

        Args:
            like: The shapes and types of one job's result.
        Returns:
            The results. They are sharded by columns, as rules want them.
        """
        count, idle = len(jobs.roles), len(programs)
        spare = -count % len(self.devices)
        roles = jnp.pad(jobs.roles, (0, spare), constant_values=idle)
        costs = jnp.pad(jobs.costs, (0, spare))
        order = self.replicate(jnp.lexsort((-costs, roles, _assign(costs, len(self.devices)))))

        def run_share(shared: Any, share: Any) -> Any:
            roles, inputs = share
            results = jax.tree.map(lambda x: jnp.zeros((len(roles), *x.shape), x.dtype), like)
            for role, program in enumerate(programs):
                first, end = (roles < role).sum(), (roles <= role).sum()
                bound = functools.partial(program, shared)
                results = self._run_range(bound, inputs, first, end, results)
            return results

        dealt = (roles[order], take(jobs.inputs, jnp.minimum(order, count - 1)))
        results = self.by_columns(self._on_shares(run_share, shared, dealt))
        return self.by_columns(take(results, jnp.argsort(order)[:count]))

    def _run_range(
        self, program: Callable[[Any], Any], clients: Any, first: Any, end: Any, results: Any
    ) -> Any:
        share = len(jax.tree.leaves(clients)[0])
        size = min(self.chunk_size, share)

        def run_chunk(index: jax.Array, results: Any) -> Any:
            if size == 1:  # Without `vmap`, loops and branches stay as cheap as they are written.
                return put_one(results, first + index, program(take(clients, first + index)))
            places = first + index * size + jnp.arange(size)
            outputs = jax.vmap(program)(take(clients, jnp.minimum(places, end - 1)))
            return put(results, jnp.where(places < end, places, share), outputs)

        return jax.lax.fori_loop(0, -((first - end) // size), run_chunk, results)

    def _on_shares(self, function: Program, shared: Any, rows: Any) -> Any:
        def on_device(shared: Any, share: Any) -> Any:
            # The gradient of a value that is not marked as varying is summed over the devices.
            return function(jax.lax.pcast(shared, _AXIS, to="varying"), share)

        whole, divided = PartitionSpec(), PartitionSpec(_AXIS)
        # Without `check_vma`, plug-ins may start a loop's carry from constants.
        mapped = jax.shard_map(
            on_device, mesh=self.mesh, in_specs=(whole, divided), out_specs=divided, check_vma=False
        )
        return padded(functools.partial(mapped, shared), rows, multiple=len(self.devices))


def _assign(costs: jax.Array, num_devices: int) -> jax.Array:
    """Gives each client, dearest first, to the least loaded device that still has room."""
    if num_devices == 1:
        return jnp.zeros(len(costs), int)

    def place(carry: Any, cost: jax.Array) -> Any:
        loads, room = carry
        device = jnp.argmin(jnp.where(room > 0, loads, jnp.inf))
        return (loads.at[device].add(cost), room.at[device].add(-1)), device

    order = jnp.argsort(-costs)
    empty = (jnp.zeros(num_devices), jnp.full(num_devices, len(costs) // num_devices))
    return jax.lax.scan(place, empty, costs[order])[1][jnp.argsort(order)]
