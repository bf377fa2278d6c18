"""Runs one experiment to its end, from the start or from its checkpoint."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fljax.engine import archive
from fljax.engine.experiment import Experiment
from fljax.engine.simulation import DivergedInPretraining, Metrics, Simulation
from fljax.engine.state import State
from fljax.study import files, gallery, interruption, pretraining
from fljax.study.folder import REPORT, RunFolder
from fljax.study.history import History
from fljax.study.identity import identify
from fljax.study.pace import Pace
from fljax.study.progress import Progress
from fljax.study.result import Result, Source
from fljax.study.summary import summarize
from fljax.values import SettingError, require

Callback = Callable[[Metrics], object]


def run(
    experiment: Experiment,
    *,
    out: str | os.PathLike[str] | None = None,
    devices: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Result:
    """Runs an experiment. Divergence is a status of the result, not an error.

    Args:
        out: A folder for the tables, the checkpoint and the report. If it holds a part of this
            experiment, the run goes on from there. None writes nothing.
        devices: As in `Simulation`.
        chunk_size: As in `Simulation`.
        progress: Whether to show progress on standard error.
        callback: Gets the metrics of each new round, as `Simulation.step` returns them.
    Raises:
        ValueError: A setting is impossible, or `out` holds another experiment.
    """
    require(callback is None or callable(callback), "callback must be a function of the metrics.")
    simulation = Simulation(experiment, devices=devices, chunk_size=chunk_size)
    return run_simulation(simulation, out, progress=progress, callback=callback)


def run_simulation(
    simulation: Simulation,
    out: str | os.PathLike[str] | None,
    *,
    progress: bool,
    callback: Callback | None = None,
    shared: Path | None = None,
) -> Result:
    """`run` for a simulation that is built already.

    Args:
        shared: A sweep's folder of pre-trained models. Its runs get no report of their own.
    """
    if out is None:
        return _Run(simulation, None, progress, callback).to_end(None)
    path, identity = Path(out).expanduser(), identify(simulation)
    with files.locked(path):
        folder = RunFolder(path, identity, simulation.experiment.rounds)
        pretrained = pretraining.file_for(simulation, shared or path)
        result = _Run(simulation, folder, progress, callback).to_end(pretrained)
        if not shared:
            pretrained.unlink(missing_ok=True)
        if not shared and not (path / REPORT).exists():
            from fljax.study.report import render  # Matplotlib is slow to import.

            files.replace(path, {REPORT: render(result)})
        return result


@dataclasses.dataclass
class _Run:
    simulation: Simulation
    folder: RunFolder | None
    shown: bool
    callback: Callback | None
    state: State | None = None
    history: History = dataclasses.field(default_factory=History)
    resumed_from: int | None = None
    saved: int = 0  # The rounds in the checkpoint.
    pace: Pace = dataclasses.field(default_factory=Pace)

    def to_end(self, pretrained: Path | None) -> Result:
        if self.folder and self._resume(self.folder) and self.folder.is_complete:
            assert self.folder.summary is not None
            summary = {k: v for k, v in self.folder.summary.items() if k != "experiment"}
            if summary["rounds"] == self.saved:
                return dataclasses.replace(self._result(summary["status"]), summary=summary)
        if not self.saved:
            self._save("running")
        try:
            status = self._train(pretrained)
        except files.StorageError:
            raise
        except BaseException:
            with contextlib.suppress(files.StorageError):  # It would hide the first error.
                self._save("interrupted")
            raise
        return self._save(status) or self._result(status)

    def _resume(self, folder: RunFolder) -> bool:
        checkpoint = folder.checkpoint()
        if checkpoint is None:
            return False
        try:
            self.state = self.simulation.restore(archive.under("state", checkpoint))
            self.history = History.from_arrays(checkpoint)
        except (SettingError, KeyError) as error:
            raise folder.misfit(error) from None
        self.resumed_from = self.saved = len(self.history.rows)
        if not self.history.diverged and not folder.is_complete:
            # The last round is always evaluated, and which is the last may have changed.
            self.history.rows[-1] |= self.simulation.scores_if_due(self.state)
        return True

    def _train(self, pretrained: Path | None) -> str:
        experiment, rows = self.simulation.experiment, self.history.rows
        if self.state is None:
            try:
                weights = pretraining.pretrain(self.simulation, pretrained, shown=self.shown)
            except DivergedInPretraining:
                return "diverged"
            self.state = self.simulation.start(weights)
            if self.simulation.starts_trained:
                self.history.base_rate = self.simulation.evaluate(self.state)["attack_success"]
        with (
            Progress("Round", experiment.rounds, done=len(rows), shown=self.shown) as progress,
            interruption.deferred(self._has_unsaved_rounds if self.folder else None) as check,
        ):
            while len(rows) < experiment.rounds and not self.history.diverged:
                state, self.state = self.state, None  # The round takes its memory.
                self.state, metrics = self.simulation.step(state, donate=True)
                rows.append(metrics)
                progress.advance(metrics)
                if self.callback:
                    self.callback(dict(metrics))
                if self.pace.is_due and len(rows) < experiment.rounds:
                    self._save("running")
                check()
        return "diverged" if self.history.diverged else "finished"

    def _has_unsaved_rounds(self) -> bool:
        return len(self.history.rows) > self.saved

    def _result(self, status: str) -> Result:
        simulation, history = self.simulation, self.history
        metrics, clients = history.metrics(), history.clients()
        summary = summarize(simulation, metrics, clients, status, history.base_rate)
        final = self.state if status == "finished" else None
        return Result(
            metrics=metrics,
            clients=clients,
            summary=summary | {"resumed_from": self.resumed_from},
            settings=simulation.flags(),
            triggers=gallery.pictures(simulation.plan, final) if final else {},
            source=Source.of(simulation, self.state),
            folder=self.folder.path if self.folder else None,
        )

    def _save(self, status: str) -> Result | None:
        if not self.folder:
            return None
        with self.pace.saving():
            result, checkpoint = self._result(status), self._checkpoint()
            self.folder.save(result, checkpoint)
        self.saved = len(self.history.rows) if checkpoint else self.saved
        return result

    def _checkpoint(self) -> dict[str, Any] | None:
        """None if no round is done, or one was cut short."""
        if self.state is None or not 0 < int(self.state.round) == len(self.history.rows):
            return None
        model = self.simulation.plan.model
        sizes = {"input_shape": model.input_shape, "classes": model.num_classes}
        return archive.flatten({"state": self.state}) | self.history.arrays() | sizes
