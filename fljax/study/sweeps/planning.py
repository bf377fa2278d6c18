"""Checks every run of a sweep, and finds its folder, before the first one trains."""

import dataclasses
import os
import sysconfig
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import jax

from fljax import data, fingerprint
from fljax.engine.experiment import Experiment, source_of
from fljax.engine.plan import Plan
from fljax.engine.simulation import Simulation
from fljax.runtime.options import Options
from fljax.runtime.placement import Placement
from fljax.storage import identity as identities
from fljax.storage.manifest import Entry, Manifest, control_of
from fljax.study.sweeps.grid import Grid, Point
from fljax.values import SettingError, require

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[2]))


class Job(NamedTuple):
    """A run that can train."""

    point: Point
    entry: Entry
    identity: dict[str, str]
    program: Any  # Equal for runs that differ only in the seed or in traced numbers.
    shape: Any  # Equal for runs that can also train together.
    runs_at_once: int  # How many of those suit the devices.
    devices: int  # That it keeps busy.
    portable: dict[str, Any]  # The point's fields, with paths that hold in any working folder.


class _ForOtherDevices(Simulation):
    """Checks all but the memory, which is for the worker to judge."""

    def _fitted(self, plan: Plan) -> Placement:
        return plan.placement


@dataclasses.dataclass
class Builder:
    """Makes simulations to check, and reads each data set once."""

    options: Options | None  # None if the runs will train elsewhere.
    _datasets: dict[Any, data.Dataset] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        (self.options or Options()).start(most=1)

    def dataset(self, point: Point) -> data.Dataset:
        source, *columns = source_of(point.fields)
        key = (source if isinstance(source, str | os.PathLike) else id(source), *columns)
        if key not in self._datasets:
            self._datasets[key] = data.load(source, *columns)
        return self._datasets[key]

    def simulation(self, point: Point) -> Simulation:
        kind, options = (Simulation, vars(self.options)) if self.options else (_ForOtherDevices, {})
        return kind(Experiment(**point.fields), dataset=self.dataset(point), **options)


@fingerprint.unchanging()
def plan(grid: Grid, builder: Builder) -> tuple[Manifest, list[Job]]:
    """A run that cannot work is marked as refused. If none can, that is an error."""
    entries, jobs, shared = [], [], None
    for point in grid.points():
        builder.dataset(point)  # Data that cannot be read is a mistake, not a refused cell.
        entries.append(entry := Entry(point.labels, point.seed, point.fields["rounds"]))
        try:
            simulation = builder.simulation(point)
            identity = identities.identify(simulation)
        except Exception as error:  # A user's plug-in can raise anything.
            entry.problem = "refused" if isinstance(error, SettingError) else "failed"
            entry.reason = explain(error)
            continue
        flags = simulation.flags()
        paths = {
            k: flags[k]
            for k in ("data", "init_from")
            if isinstance(point.fields[k], str | os.PathLike)
        }
        program = (jax.tree.structure(simulation.plan), *simulation.fingerprints.values())
        placement = simulation.plan.placement
        batching = (simulation.shape, placement.runs_at_once, len(placement.devices))
        jobs.append(Job(point, entry, identity, program, *batching, point.fields | paths))
        shared = {k: v for k, v in flags.items() if shared is None or shared.get(k) == v}
    require(jobs, f"Every run of the sweep is refused. The first: {entries[0].reason}")
    axes = {name: list(axis) for name, axis in grid.axes.items()}
    control, no_attack = control_of(axes, grid.plain_label), grid.plain_label("attack")
    return Manifest(axes, control, no_attack, shared or {}, entries, grid.given), jobs


def explain(error: BaseException) -> str:
    """One line for the table. For a fault in code, it has the last place outside the libraries."""
    if isinstance(error, SettingError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}{place}"
