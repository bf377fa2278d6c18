"""How a run is carried out. Unlike the experiment, this changes its results only by rounding."""

import dataclasses
from typing import Annotated

from fljax.data import Dataset
from fljax.engine import hosts, memory
from fljax.engine.placement import Placement
from fljax.engine.plan import Plan
from fljax.kernels.layout import on_cpu
from fljax.values import Bounds, Count, conform, field_hints

_VECTOR = 8  # Samples. The kernels of `cnn` and `lenet5` are fastest on multiples of it.


@dataclasses.dataclass(frozen=True)
class Execution:
    """The options of `Simulation`, checked. None leaves the choice to fljax."""

    devices: Count | None = None
    chunk_size: Count | None = None
    rounds_per_dispatch: Annotated[int, Bounds(1, 256, "a whole number from 1 to 256")] | None = (
        None
    )
    deterministic: bool = False

    def __post_init__(self) -> None:
        for name, hint in field_hints(Execution).items():
            object.__setattr__(self, name, conform(getattr(self, name), hint, name))

    def start(self, most: int) -> Placement:
        """Starts JAX, and chooses devices for rounds of this many clients."""
        return Placement.start(self.devices, most=most, deterministic=self.deterministic)

    def suited_to(self, plan: Plan, dataset: Dataset) -> Plan:
        """The plan, with the sizes of a chunk, of a dispatch and of short batches."""
        chunk, rounds, (limit, in_use) = 1, 1, plan.placement.memory
        if not on_cpu():
            # What happens to be in use must not decide where runs or processes have to agree.
            free = limit if self.deterministic or hosts.are_several() else limit - in_use
            chunk, rounds = (
                memory.chunk_size(plan, dataset, free),
                memory.rounds_at_once(plan, limit),
            )
        placement = dataclasses.replace(
            plan.placement,
            chunk_size=self.chunk_size or chunk,
            rounds_at_once=self.rounds_per_dispatch or rounds,
            may_shrink=self.chunk_size is None and chunk > 1,
        )
        # Under `vmap`, every client would pay for every size.
        shorter = _shorter(plan, dataset) if on_cpu() and placement.chunk_size == 1 else ()
        recipe = dataclasses.replace(plan.recipe, shorter=shorter)
        return dataclasses.replace(plan, placement=placement, recipe=recipe)


def _shorter(plan: Plan, dataset: Dataset) -> tuple[int, ...]:
    """Each size compiles the model again, which pays only if clients have few batches.

    It goes by the mean client, so that all seeds share one program.
    """
    mean, batch = len(dataset.train.labels) // plan.setup.num_clients, plan.recipe.batch_size
    half = min(batch // 2, 2 * mean)
    sizes = [half // 2] * (mean < batch) + [half] * (mean < 2 * batch)
    return tuple(sorted({size - size % _VECTOR for size in sizes} - {0}))
