"""Checks every run of a sweep, and finds its folder, before the first one trains."""

import dataclasses
import json
import os
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import jax

from fljax import data
from fljax.engine.execution import Execution
from fljax.engine.experiment import Experiment, source_of
from fljax.engine.plan import Plan
from fljax.engine.simulation import Simulation
from fljax.study import folder as names
from fljax.study import identity as identities
from fljax.study.sweeps.grid import Grid, Point
from fljax.study.sweeps.manifest import Entry, Manifest
from fljax.values import SettingError, require

_NAMED_BY = ("attack", "defense", "aggregator")
_LIBRARIES = (*identities.INSTALLED, str(Path(__file__).parents[2]))


class Job(NamedTuple):
    """A run that can train."""

    point: Point
    entry: Entry
    identity: dict[str, str]
    program: Any  # Equal for runs that differ only in the seed or in traced numbers.
    portable: dict[str, Any]  # The point's fields, with paths that hold in any working folder.


class _ForOtherDevices(Simulation):
    """Checks all but the memory, which is for the worker to judge."""

    def _fitted(self, plan: Plan) -> Plan:
        return plan


@dataclasses.dataclass
class Builder:
    """Makes simulations to check, and reads each data set once."""

    execution: Execution | None  # None if the runs will train elsewhere.
    _datasets: dict[Any, data.Dataset] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        (self.execution or Execution()).start(most=1)

    def dataset(self, point: Point) -> data.Dataset:
        source, *columns = source_of(point.fields)
        key = (source if isinstance(source, str | os.PathLike) else id(source), *columns)
        if key not in self._datasets:
            self._datasets[key] = data.load(source, *columns)
        return self._datasets[key]

    def simulation(self, point: Point) -> Simulation:
        kind, options = (
            (Simulation, vars(self.execution)) if self.execution else (_ForOtherDevices, {})
        )
        return kind(Experiment(**point.fields), dataset=self.dataset(point), **options)


def plan(grid: Grid, builder: Builder) -> tuple[Manifest, list[Job]]:
    """A run that cannot work is marked as refused. If none can, that is an error."""
    entries, jobs, shared = [], [], None
    for point in grid.points():
        builder.dataset(point)  # Data that cannot be read is a mistake, not a refused cell.
        entries.append(entry := Entry(point.labels, point.seed, point.fields["rounds"]))
        try:
            simulation = builder.simulation(point)
        except Exception as error:  # A user's plug-in can raise anything.
            entry.problem = "refused" if isinstance(error, SettingError) else "failed"
            entry.reason = explain(error)
            continue
        identity, flags = identities.identify(simulation), simulation.flags()
        paths = {
            k: flags[k]
            for k in ("data", "init_from")
            if isinstance(point.fields[k], str | os.PathLike)
        }
        program = jax.tree.structure(simulation.plan)
        jobs.append(Job(point, entry, identity, program, point.fields | paths))
        shared = {k: v for k, v in flags.items() if shared is None or shared.get(k) == v}
    require(jobs, f"Every run of the sweep is refused. The first: {entries[0].reason}")
    axes = {name: list(axis) for name, axis in grid.axes.items()}
    return Manifest(axes, grid.control, grid.plain_label("attack"), shared or {}, entries), jobs


def explain(error: BaseException) -> str:
    """One line for the table. For a fault in code, it has the last place outside the libraries."""
    if isinstance(error, SettingError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}{place}"


def assign_folders(jobs: list[Job], out: Path) -> None:
    """Names each run's folder, and refuses a sweep that would drop results that `out` holds."""
    require(not (out / names.SUMMARY).exists(), f"{out} holds a single run. Choose another --out.")
    theirs = [file.name for file in out.glob("table.*")] if not (out / names.SWEEP).exists() else []
    require(
        not theirs or (out / "runs").is_dir(),
        f"{out} holds {', '.join(theirs)} but no sweep. Choose another --out.",
    )
    by_length = len({job.entry.rounds for job in jobs}) > 1  # Else more rounds continue a run.

    def mark(identity: dict[str, str], rounds: Any) -> str:
        return json.dumps([identity, rounds if by_length else None], sort_keys=True)

    stored = _stored_runs(out)
    known = {mark(run.identity, run.rounds): name for name, run in stored.items()}
    for job in jobs:
        own = mark(job.identity, job.entry.rounds)
        fresh = identities.folder_name(job.identity, _NAMED_BY, own)
        job.entry.name = known.get(own, f"{fresh}-seed{job.entry.seed}")
        if job.entry.name in stored:
            names.RunFolder(job.entry.folder(out), job.identity, job.entry.rounds)
    dropped = sorted(stored.keys() - {job.entry.name for job in jobs})
    if dropped:
        compared = (identities.differences(stored[dropped[0]].identity, j.identity) for j in jobs)
        changes = min(compared, key=len) or ["the rounds differ"]
        raise SettingError(
            f"{out} holds a different sweep: this one leaves out {len(dropped)} of its runs. For "
            f"{out / 'runs' / dropped[0]}, {'; '.join(changes)}. Choose another --out, or remove "
            "the runs that you no longer want."
        )


class _Stored(NamedTuple):
    identity: dict[str, str]
    rounds: int | None  # That it was meant to have.


def _stored_runs(out: Path) -> dict[str, _Stored]:
    earlier = Manifest.read(out).runs if (out / names.SWEEP).exists() else []
    rounds = {entry.name: entry.rounds for entry in earlier}
    summaries = {path: names.read_summary(path) for path in sorted(out.glob("runs/*/"))}
    return {
        path.name: _Stored(identities.upgraded(summary["experiment"]), rounds.get(path.name))
        for path, summary in summaries.items()
        if summary and names.holds_results(path, summary)
    }
