"""`fljax.sweep`: runs what is missing of a grid of experiments, and returns the table."""

import contextlib
import dataclasses
import functools
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Annotated, Any

import jax
import pandas as pd

from fljax.engine.experiment import Experiment
from fljax.engine.metrics import Metrics
from fljax.kernels.layout import on_cpu
from fljax.reports import table
from fljax.reports.report import report
from fljax.reports.results import REPORTS
from fljax.reports.sweep_runs import Sweep
from fljax.runtime import hosts
from fljax.runtime.options import Options
from fljax.storage import files
from fljax.storage.manifest import Manifest
from fljax.study.sweeps import planning, spare_cores, worker
from fljax.study.sweeps.batches import batches_of
from fljax.study.sweeps.grid import Grid
from fljax.study.sweeps.planning import Job
from fljax.study.sweeps.reuse import Moves
from fljax.values import Bounds, Count, SettingError, conform, require

SweepCallback = Callable[[dict[str, Any], Metrics], object]
_Outcomes = Generator[tuple[Job, str | None], None, None]  # Each run, with why it failed.
_UpTo256 = Annotated[int, Bounds(1, 256, "a whole number from 1 to 256")] | None


def sweep(
    experiment: Experiment | Mapping[str, Any] | None = None,
    *,
    rows: Mapping[str, Mapping[str, Any]] | None = None,
    seeds: int | None = None,
    out: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    devices: int | None = None,
    chunk_size: int | None = None,
    rounds_per_dispatch: int | None = None,
    deterministic: bool = False,
    keep_updates: int | None = None,
    runs_at_once: int | None = None,
    workers: int | None = 1,
    executor: futures.Executor | None = None,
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
        devices: This and the next three are as in `Simulation`, for each run.
        keep_updates: As in `run`.
        runs_at_once: The most runs that train in one program, if they differ only in the seed or in
            traced numbers. By default 1 on a CPU, and up to 32 on a GPU.
        workers: The processes of this machine that train runs on its CPU. None is so many that
            every core has a client. Unless it is 1, a script needs `if __name__ == "__main__"`.
        executor: Trains the runs, on workers that can see `out` and the data.
        callback: Gets a run's labels and seed, and the metrics of each new round. With workers
            or an executor, it gets them when that run has ended.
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
    require(
        executor is None or isinstance(executor, futures.Executor),
        "executor must be a concurrent.futures.Executor. For Dask, pass client.get_executor().",
    )
    require(
        not hosts.are_several(), "After connect, a sweep cannot run: give it an executor instead."
    )
    runs_at_once = conform(runs_at_once, _UpTo256, "runs_at_once")
    workers = conform(workers, _UpTo256, "workers")
    require(
        (bool(executor) + (workers != 1) + (runs_at_once not in (None, 1))) <= 1,
        "Workers train one run at a time. Give only one of runs_at_once, workers and an executor.",
    )
    options = Options(devices, chunk_size, rounds_per_dispatch, deterministic, keep_updates)
    builder = planning.Builder(None if executor else options)  # Before any value can start JAX.
    require(workers in (None, 1) or on_cpu(), "workers are for a CPU. For GPUs, give an executor.")
    worker.note_start()
    manifest, jobs = planning.plan(Grid.of(base, rows, axes), builder)
    with contextlib.ExitStack() as stack:
        folder = Path(out or stack.enter_context(tempfile.TemporaryDirectory())).expanduser()
        if not dry_run:
            stack.enter_context(files.locked(folder))
        moves = Moves.plan(manifest, jobs, folder)
        files.require_own(folder, REPORTS)
        if dry_run:
            return _preview(manifest, moves)
        training = _Training(manifest, folder, options, runs_at_once, progress, callback)
        training.begin(moves)
        pending = training.pending(jobs)
        workers = min(workers or spare_cores.workers_for(pending, builder), len(pending))
        with spare_cores.pool(workers) if workers > 1 else contextlib.nullcontext(executor) as pool:
            training.run(pending, builder, pool)
        return report(folder) if out else table.cells(Sweep.of(manifest, folder))


def _preview(manifest: Manifest, moves: Moves) -> pd.DataFrame:
    """Each run with its status, and why it would be trained again."""
    runs = table.runs(Sweep.of(manifest, moves.out))[[*manifest.axes, "seed", "status", "reason"]]
    reasons = {job.entry.name: reason for job, reason in moves.outdated.values()}
    for row, entry in enumerate(manifest.runs):
        if entry.name in reasons:
            runs.loc[row, ["status", "reason"]] = "pending", reasons[entry.name]
    return runs


@dataclasses.dataclass
class _Training:
    manifest: Manifest
    folder: Path
    options: Options
    runs_at_once: int | None
    shown: bool
    callback: SweepCallback | None
    keeps_table: bool = False  # Whether the folder shows its shorter runs until all have ended.

    def begin(self, moves: Moves) -> None:
        for line in moves.describe():
            print(line, file=sys.stderr, flush=True)  # Even if progress is not shown.
        moves.make()
        earlier = moves.earlier.runs if moves.earlier else []
        rounds = {entry.name: entry.rounds for entry in self.manifest.runs}
        self.keeps_table = any(e.rounds < rounds.get(e.name, 0) for e in earlier) and all(
            entry.outcome(self.folder)[0] != "pending" for entry in earlier
        )
        self._record()

    def pending(self, jobs: list[Job]) -> list[Job]:
        """With those that share a program next to each other."""
        groups: dict[Any, dict[str, Job]] = {}  # Two cells may be the same experiment.
        for job in jobs:
            if job.entry.outcome(self.folder)[0] == "pending":
                groups.setdefault(job.program, {}).setdefault(job.entry.name, job)
        pending = [job for group in groups.values() for job in group.values()]
        count, refused = len(self.manifest.runs), len(self.manifest.runs) - len(jobs)
        self._say(f"{count} runs: {len(pending)} to train{f', {refused} refused' * bool(refused)}.")
        return pending

    def run(
        self, jobs: list[Job], builder: planning.Builder, executor: futures.Executor | None
    ) -> None:
        ended = self._on_workers(jobs, executor) if executor else self._here(jobs, builder)
        with contextlib.closing(ended):
            for job, reason in ended:
                if reason:
                    self._mark_failed(job, reason)
        self.manifest.write(self.folder)

    def _here(self, jobs: Sequence[Job], builder: planning.Builder) -> _Outcomes:
        begun = 0
        for batch in batches_of(jobs, self.runs_at_once):
            first, begun = begun + 1, begun + len(batch)
            tasks = [self._task(job, job.point.fields) for job in batch]
            dataset = functools.partial(builder.dataset, batch[0].point)
            listeners = [self._listener(job) for job in batch]
            if len(batch) > 1:
                self._say(f"Runs {first} to {begun}/{len(jobs)}, from: {batch[0].point}")
                reason = worker.attempt_together(tasks, dataset(), listeners, shown=self.shown)
                if not reason:
                    continue
                # Only that tells which of them is at fault, if any is.
                warnings.warn(f"Runs go on one by one, as a batch failed: {reason}", stacklevel=1)
            for number, (job, task, listener) in enumerate(
                zip(batch, tasks, listeners, strict=True), first
            ):
                self._say(f"Run {number}/{len(jobs)}: {job.point}")
                yield job, worker.attempt(task, dataset, shown=self.shown, callback=listener)

    def _on_workers(self, jobs: Sequence[Job], executor: futures.Executor) -> _Outcomes:
        options = bool(self.callback), jax.config.values["jax_compilation_cache_dir"] is not None
        sent = {
            executor.submit(
                worker.attempt_on_worker, worker.Parcel(self._task(job, job.portable)), *options
            ): job
            for job in jobs
        }
        try:
            for number, future in enumerate(futures.as_completed(sent), 1):
                job, error = sent[future], future.exception()
                if isinstance(error, SettingError):  # The folder or the executor is at fault.
                    raise error
                reason, rows = (planning.explain(error), []) if error else future.result()
                self._say(f"Run {number}/{len(jobs)} has ended: {job.point}")
                if listener := self._listener(job):
                    for row in rows:
                        listener(row)
                yield job, reason
        finally:
            for future in sent:
                future.cancel()

    def _task(self, job: Job, fields: dict[str, Any]) -> worker.Task:
        sweep = self.folder.absolute()
        return worker.Task(fields, job.identity, self.options, sweep, job.entry.folder(sweep))

    def _listener(self, job: Job) -> Callable[[Metrics], object] | None:
        place = job.point.labels | {"seed": job.point.seed}
        return functools.partial(self.callback, place) if self.callback else None

    def _mark_failed(self, job: Job, reason: str) -> None:
        self._say(f"It failed: {reason}")
        for entry in self.manifest.runs:
            if entry.name == job.entry.name:
                entry.problem, entry.reason = "failed", reason
        self._record()

    def _record(self) -> None:
        if not self.keeps_table:
            self.manifest.write(self.folder)

    def _say(self, text: str) -> None:
        if self.shown:
            print(text, file=sys.stderr, flush=True)
