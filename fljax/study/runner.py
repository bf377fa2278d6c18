"""Runs one experiment to its end, from the start or from its checkpoint."""

import contextlib
import dataclasses
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from fljax import archive
from fljax.engine.experiment import Experiment
from fljax.engine.simulation import DivergedInPretraining, Metrics, Simulation
from fljax.engine.state import State
from fljax.models import Weights
from fljax.runtime import hosts
from fljax.storage import files
from fljax.storage.folder import REPORT, TRIGGERS, RunFolder
from fljax.storage.history import History
from fljax.storage.identity import Identity, identify
from fljax.storage.result import Result, Source
from fljax.storage.summary import carried_over, summarize
from fljax.study import interruption, pretraining
from fljax.study.progress import Progress
from fljax.study.save_timer import SaveTimer
from fljax.values import SettingError, require

Callback = Callable[[Metrics], object]


def run(
    experiment: Experiment,
    *,
    out: str | os.PathLike[str] | None = None,
    devices: int | None = None,
    chunk_size: int | None = None,
    rounds_per_dispatch: int | None = None,
    deterministic: bool = False,
    keep_updates: int | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Result:
    """Runs an experiment. Divergence is a status of the result, not an error.

    Args:
        out: A folder for the tables, the checkpoint and the report. If it holds a part of this
            experiment, the run goes on from there. None writes nothing.
        devices: This and the next three are as in `Simulation`.
        keep_updates: Writes the updates of every so many rounds under `updates/` in `out`.
        progress: Whether to show progress on standard error.
        callback: Gets the metrics of each new round, as `Simulation.step` returns them.
    Raises:
        ValueError: A setting is impossible, or `out` holds another experiment.
    """
    require(callback is None or callable(callback), "callback must be a function of the metrics.")
    require(out or callback or not keep_updates, "keep_updates needs out, or a callback.")
    simulation = Simulation(
        experiment,
        devices=devices,
        chunk_size=chunk_size,
        rounds_per_dispatch=rounds_per_dispatch,
        deterministic=deterministic,
        keep_updates=keep_updates,
    )
    return run_simulation(simulation, out, progress=progress, callback=callback)


def run_simulation(
    simulation: Simulation,
    out: str | os.PathLike[str] | None,
    *,
    progress: bool,
    callback: Callback | None = None,
    shared: Path | None = None,
    identity: Identity | None = None,
) -> Result:
    """`run` for a simulation that is built already.

    Args:
        shared: A sweep's folder of pre-trained models. Its runs get no report of their own.
        identity: The simulation's, if it is known.
    """
    hosts.require_same(lambda: _agreement(simulation, out))
    shown = progress and hosts.is_first()
    if out is None:
        return _Run(simulation, None, shown, callback).to_end(None)
    path, folder, pretrained = Path(out).expanduser(), None, None
    identity = identity or identify(simulation)
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_first():
                stack.enter_context(files.locked(path))
                folder = RunFolder(path, identity, simulation.experiment.rounds)
                pretrained = pretraining.file_for(identity, shared or path)
        result = _Run(simulation, folder, shown, callback).to_end(pretrained)
        with hosts.together():
            if folder and not shared:
                if pretrained:
                    pretrained.unlink(missing_ok=True)
                _add_report(result, path)
        return result


def _agreement(simulation: Simulation, out: Any) -> dict[str, Any]:
    """What all processes must have in common."""
    placement = simulation.plan.placement
    return identify(simulation) | {
        "rounds": simulation.experiment.rounds,
        "the use of out": out is not None,
        "the number of devices": len(placement.devices),
        "chunk_size": placement.chunk_size,
        "rounds_per_dispatch": placement.rounds_at_once,
        "keep_updates": simulation.options.keep_updates,
    }


def _add_report(result: Result, path: Path) -> None:
    if result.triggers and not (path / TRIGGERS).exists():
        files.replace(path, {TRIGGERS: result.triggers})
    if not (path / REPORT).exists():
        from fljax.reports.run_page import render  # Matplotlib is slow to import.

        files.replace(path, {REPORT: render(result)})


@dataclasses.dataclass
class _Run:
    simulation: Simulation
    folder: RunFolder | None  # Of several processes, only the first has one.
    shown: bool
    callback: Callback | None
    state: State | None = None
    history: History = dataclasses.field(default_factory=History)
    before: dict[str, Any] = dataclasses.field(default_factory=dict)  # The folder's summary.
    first: Weights | None = None  # The model before round 1, if the base rate needs it again.
    resumed_from: int | None = None
    saved: int = 0  # The rounds in the checkpoint.
    timer: SaveTimer = dataclasses.field(default_factory=SaveTimer)

    def to_end(self, pretrained: Path | None) -> Result:
        stored = hosts.from_first(self._stored)
        self.before = json.loads(str(stored["summary"]))
        if "state/round" in stored:
            self._resume(stored)
            self._warn_of_missing_updates()
            if stored["complete"] and self.before["rounds"] == self.saved:
                return dataclasses.replace(self._result(self.before["status"]), summary=self.before)
        if not self.saved:
            self._save("running")
        try:
            status = self._train(pretrained)
        except files.StorageError:
            raise
        except BaseException:
            with contextlib.suppress(files.StorageError):  # It would hide the first error.
                if self._has_unsaved_rounds() or self.saved != self.resumed_from:
                    self._save("interrupted")
            raise
        return self._save(status) or self._result(status)

    def _stored(self) -> dict[str, Any]:
        """The checkpoint, if there is one, with what the folder says about it."""
        if not self.folder:
            return {"summary": "{}"}
        checkpoint = self.folder.checkpoint() or {}
        summary = {k: v for k, v in (self.folder.summary or {}).items() if k != "experiment"}
        return checkpoint | {"complete": self.folder.is_complete, "summary": json.dumps(summary)}

    def _resume(self, stored: archive.Arrays) -> None:
        with hosts.together():
            try:
                self.state = self.simulation.restore(archive.under("state", stored))
                self.history = History.from_arrays(stored)
                if first := archive.under("first", stored):
                    self.first = archive.restore(self.simulation.plan.model.shapes, first)
            except (SettingError, KeyError) as error:
                raise (self.folder.misfit(error) if self.folder else SettingError(error)) from None
        self.resumed_from = self.saved = len(self.history.rows)
        if not self.history.diverged and not stored["complete"]:
            # The last round is always evaluated, and which is the last may have changed.
            self.history.rows[-1] |= self.simulation.scores_if_due(self.state)

    def _train(self, pretrained: Path | None) -> str:
        experiment, rows = self.simulation.experiment, self.history.rows
        if self.state is None:
            try:
                with self._turn_to_write(pretrained):
                    weights = pretraining.pretrain(self.simulation, pretrained, shown=self.shown)
            except DivergedInPretraining:
                return "diverged"
            self.state = self.simulation.start(weights)
            if self.simulation.starts_trained:
                self.history.base_rate = self.simulation.evaluate(self.state)["attack_success"]
                if self.simulation.plan.attack.has_backdoor and jax.tree.leaves(self.state.attack):
                    self.first = jax.tree.map(np.array, self.state.weights)
        with (
            Progress("Round", experiment.rounds, done=len(rows), shown=self.shown) as progress,
            interruption.deferred(self._has_unsaved_rounds if self.folder else None) as check,
        ):
            while len(rows) < experiment.rounds and not self.history.diverged:
                state, self.state = self.state, None  # The round takes its memory.
                left = experiment.rounds - len(rows)
                self.state, added = self.simulation.steps(state, left, donate=True)
                if self.folder and len(rows) == (self.resumed_from or 0):
                    self._require_unchanged()
                self._save_updates(added)
                rows += [{k: v for k, v in row.items() if k != "updates"} for row in added]
                for metrics in added:
                    progress.advance(metrics)
                    if self.callback:
                        self.callback(dict(metrics))
                if self.timer.is_due and len(rows) < experiment.rounds:
                    self._save("running")
                check()
        if self.history.diverged:
            return "diverged"
        if self.first is not None and self.state:  # The attack may have learnt its trigger since.
            first = self.simulation.plan.placement.put(self.first)
            scores = self.simulation.evaluate(dataclasses.replace(self.state, weights=first))
            self.history.base_rate = scores["attack_success"]
        return "finished"

    def _save_updates(self, rounds: list[Metrics]) -> None:
        for metrics in rounds:
            if self.folder and "updates" in metrics:
                layers = archive.named(self.simulation.plan.model.shapes.params)
                layout = {"names": list(layers), "sizes": [x.size for x in layers.values()]}
                arrays = {"updates": metrics["updates"], **metrics["clients"], **layout}
                self.folder.save_updates(metrics["round"], arrays)

    def _warn_of_missing_updates(self) -> None:
        every = self.simulation.options.keep_updates
        if every and self.folder and self.folder.lacks_updates(range(every, self.saved + 1, every)):
            warnings.warn(
                f"{self.folder.path} holds {self.saved} rounds already, and not all their updates. "
                "To get those, run it again with another --out.",
                stacklevel=1,
            )

    def _require_unchanged(self) -> None:
        """The round is traced now, which may be minutes after the identity was taken."""
        state, self.state = self.state, None  # So that it is not saved if this fails.
        self.simulation.require_unchanged()
        self.state = state

    def _turn_to_write(self, file: Path | None) -> contextlib.AbstractContextManager[None]:
        """Workers of a sweep wait for the one that pre-trains the model that they share."""
        is_shared = file and self.folder and file.parent != self.folder.path
        if not (file and is_shared and self.simulation.experiment.pretrain_rounds):
            return contextlib.nullcontext()
        return files.locked(file.parent, f".{file.stem}.lock", wait=True)

    def _has_unsaved_rounds(self) -> bool:
        return len(self.history.rows) > self.saved

    def _result(self, status: str) -> Result:
        simulation, history = self.simulation, self.history
        metrics, clients = history.metrics(), history.clients()
        final = self.state if status == "finished" else None
        classes, by_client = map(pd.DataFrame, simulation.breakdown(final) if final else ({}, {}))
        summary = summarize(simulation, metrics, clients, classes, status, history.base_rate)
        return Result(
            metrics=metrics,
            clients=clients,
            classes=classes,
            client_accuracy=by_client,
            summary=summary | carried_over(self.before, summary, self.resumed_from),
            settings=simulation.flags(),
            triggers=simulation.pictures(final) if final else {},
            source=Source.of(simulation, self.state),
            folder=self.folder.path if self.folder else None,
        )

    def _save(self, status: str) -> Result | None:
        if not self.folder:
            return None
        with self.timer.saving():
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
        scaling = {"scaling": np.array(model.scaling)} if model.scaling else {}
        return (
            archive.flatten({"state": self.state, "first": self.first})
            | self.history.arrays()
            | sizes
            | scaling
        )
