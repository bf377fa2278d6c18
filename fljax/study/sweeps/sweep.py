"""`fljax.sweep`: runs what is missing of a grid of experiments, and returns the table."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from fljax.engine.experiment import Experiment
from fljax.engine.round import run_round
from fljax.engine.simulation import Metrics
from fljax.study import files
from fljax.study.runner import run_simulation
from fljax.study.sweeps import planning, table
from fljax.study.sweeps.grid import Grid
from fljax.study.sweeps.manifest import Manifest
from fljax.study.sweeps.report import write_reports
from fljax.values import Count, conform, require

SweepCallback = Callable[[dict[str, Any], Metrics], object]

_GROUPS_BETWEEN_PURGES = 30  # Smaller programs, such as evaluation, are worth keeping for longer.


def sweep(
    experiment: Experiment | Mapping[str, Any] | None = None,
    *,
    rows: Mapping[str, Mapping[str, Any]] | None = None,
    seeds: int | None = None,
    out: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    devices: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
    callback: SweepCallback | None = None,
    **axes: Any,
) -> pd.DataFrame:
    """Runs every combination of the axes, and returns the content of `table.csv`.

    A run that is refused, fails or diverges is marked in the table, and the others go on.

    Args:
        experiment: What the runs have in common, or a dict of its fields.
        rows: A further axis: for each name, the fields that it sets.
        seeds: Short for `seed=range(seeds)`.
        out: A folder for the runs, the tables and the report. What it holds of this sweep is not
            trained again. None keeps nothing.
        dry_run: Only checks, and returns a row for each run with its status.
        callback: Gets a run's labels and seed, and the metrics of each new round.
        axes: For any field of `Experiment`, a list of values or a dict of them by label.
    Raises:
        ValueError: A value is wrong, no run can work, or `out` holds other results.
    """
    base = vars(experiment) if isinstance(experiment, Experiment) else experiment or {}
    require(isinstance(base, Mapping), f"Expected an Experiment, not {experiment!r}.")
    require(callback is None or callable(callback), "callback must be a function.")
    if seeds is not None:
        require("seed" not in axes, "Give either seed or seeds.")
        axes["seed"] = range(conform(seeds, Count, "seeds"))
    grid, builder = Grid.of(base, rows, axes), planning.Builder(devices, chunk_size)
    manifest, jobs = planning.plan(grid, builder)
    with contextlib.ExitStack() as stack:
        folder = Path(out or stack.enter_context(tempfile.TemporaryDirectory())).expanduser()
        if not dry_run:
            stack.enter_context(files.locked(folder))
        planning.assign_folders(jobs, folder)
        if dry_run:
            return table.runs(manifest, folder)[[*manifest.axes, "seed", "status", "reason"]]
        manifest.write(folder)
        _train(manifest, jobs, builder, folder, progress, callback)
        return write_reports(folder) if out else table.cells(manifest, table.runs(manifest, folder))


def _train(
    manifest: Manifest,
    jobs: list[planning.Job],
    builder: planning.Builder,
    folder: Path,
    shown: bool,
    callback: SweepCallback | None,
) -> None:
    def say(text: str) -> None:
        if shown:
            print(text, file=sys.stderr, flush=True)

    groups: dict[Any, dict[str, planning.Job]] = {}  # Two cells may be the same experiment.
    for job in jobs:
        if job.entry.outcome(folder)[0] == "pending":
            groups.setdefault(job.program, {}).setdefault(job.entry.name, job)
    total, number = sum(map(len, groups.values())), 0
    refused = len(manifest.runs) - len(jobs)
    say(
        f"{len(manifest.runs)} runs: {total} to train"
        + f", {refused} refused" * bool(refused)
        + "."
    )
    for index, group in enumerate(groups.values()):
        # Each compiled round holds memory and many mappings, of which Linux allows 65,530.
        if index:
            run_round.clear_cache()  # type: ignore[attr-defined]
        if index and index % _GROUPS_BETWEEN_PURGES == 0:
            jax.clear_caches()
        for job in group.values():
            say(f"Run {(number := number + 1)}/{total}: {job.point}")
            if reason := _attempt(job, builder, folder, shown, callback):
                say(f"It failed: {reason}")
                for entry in (entry for entry in manifest.runs if entry.name == job.entry.name):
                    entry.problem, entry.reason = "failed", reason
                manifest.write(folder)


def _attempt(
    job: planning.Job,
    builder: planning.Builder,
    folder: Path,
    shown: bool,
    callback: SweepCallback | None,
) -> str | None:
    """Returns why the run failed, if it did."""
    place = job.point.labels | {"seed": job.point.seed}
    try:
        run_simulation(
            builder.simulation(job.point),
            job.entry.folder(folder),
            progress=shown,
            callback=callback and functools.partial(callback, place),
            shared=folder / "pretrained",
        )
    except files.StorageError:
        raise
    except Exception as error:  # A user's plug-in can raise anything.
        return planning.explain(error)
    return None
