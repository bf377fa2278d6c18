"""Runs one experiment from start to end."""

import contextlib
import dataclasses
import os
import time
from pathlib import Path

from fljax.engine.experiment import Experiment
from fljax.engine.simulation import DivergedInPretraining, Metrics, Simulation
from fljax.engine.state import State
from fljax.study.folder import RunFolder
from fljax.study.identity import identify
from fljax.study.progress import Progress
from fljax.study.result import Result, clients_table, metrics_table, summarize

_SECONDS_BETWEEN_SAVES = 2
_SAVING_SHARE = 0.02  # Of the time, at most.


def run(
    experiment: Experiment,
    *,
    out: str | os.PathLike[str] | None = None,
    devices: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Result:
    """Runs an experiment. Divergence is a status of the result, not an error.

    Args:
        out: A folder for the tables, the summary and the report. None writes nothing.
        devices: As in `Simulation`.
        chunk_size: As in `Simulation`.
        progress: Whether to show progress on standard error.
    Raises:
        ValueError: A setting is impossible, or `out` holds another experiment.
    """
    return run_simulation(
        Simulation(experiment, devices=devices, chunk_size=chunk_size), out, progress
    )


def run_simulation(
    simulation: Simulation, out: str | os.PathLike[str] | None, progress: bool
) -> Result:
    """`run` for a simulation that is built already."""
    with contextlib.ExitStack() as stack:
        folder = None
        if out is not None:
            path = Path(out).expanduser()
            folder = stack.enter_context(
                RunFolder.open(path, identify(simulation), simulation.settings())
            )
        return _Run(simulation, folder, progress).to_end()


@dataclasses.dataclass
class _Run:
    simulation: Simulation
    folder: RunFolder | None
    shown: bool
    state: State | None = None
    history: list[Metrics] = dataclasses.field(default_factory=list)
    next_save: float = 0

    def to_end(self) -> Result:
        self._save("running")
        try:
            result = self._result(self._train())
        except BaseException:
            self._save("interrupted")
            raise
        if self.folder:
            self.folder.save(result)  # The figures are safe even if drawing them fails.
            from fljax.study.report import render  # Matplotlib is slow to import.

            self.folder.save(result, render(result))
        return result

    def _train(self) -> str:
        experiment = self.simulation.experiment
        try:
            with Progress("Pre-training", experiment.pretrain_rounds, shown=self.shown) as progress:
                self.state = self.simulation.init(progress.advance)
        except DivergedInPretraining:
            return "diverged"
        with Progress("Round", experiment.rounds, shown=self.shown) as progress:
            for _ in range(experiment.rounds):
                self.state, metrics = self.simulation.step(self.state, donate=True)
                self.history.append(metrics)
                progress.advance(metrics)
                if metrics["diverged"]:
                    return "diverged"
                if time.monotonic() >= self.next_save:
                    self._save("running")
        return "finished"

    def _result(self, status: str) -> Result:
        metrics, clients = metrics_table(self.history), clients_table(self.history)
        summary = summarize(self.simulation, metrics, clients, status)
        path = self.folder.path if self.folder else None
        return Result(metrics, clients, summary, self.simulation, self.state, path)

    def _save(self, status: str) -> None:
        started = time.monotonic()
        if self.folder:
            self.folder.save(self._result(status))
        pause = (time.monotonic() - started) / _SAVING_SHARE
        self.next_save = started + max(_SECONDS_BETWEEN_SAVES, pause)
