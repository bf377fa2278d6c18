"""One run with its folder: how it resumes, starts, takes in new rounds, saves and ends."""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from fljax import archive
from fljax.data import encoding
from fljax.engine.metrics import Metrics
from fljax.engine.simulation import DivergedInPretraining, Simulation
from fljax.engine.state import State
from fljax.models import Weights
from fljax.runtime import hosts
from fljax.storage import files
from fljax.storage.folder import RunFolder
from fljax.storage.history import History
from fljax.storage.result import Result, Source
from fljax.storage.summary import carried_over, summarize
from fljax.study import interruption, pretraining
from fljax.study.progress import Progress
from fljax.study.save_timer import SaveTimer
from fljax.values import SettingError

Callback = Callable[[Metrics], object]


@dataclasses.dataclass
class Run:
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
    has_ended: bool = False

    @property
    def left(self) -> int:
        """The rounds that it still has to train. There are none if pre-training diverged."""
        can_go_on = self.state is not None and not self.history.diverged
        return can_go_on * (self.simulation.experiment.rounds - len(self.history.rows))

    def to_end(self, pretrained: Path | None) -> Result:
        if result := self.open():
            return result
        with self.saved_if_interrupted():
            self.start(pretrained)
            if self.left:
                self._train()
            return self.end()

    def open(self) -> Result | None:
        """Takes up what the folder holds. Returns the result, if that is all of the run."""
        stored = hosts.from_first(self._stored)
        self.before = json.loads(str(stored["summary"]))
        devices = self.simulation.plan.placement.devices
        if self.before.get("device", {}).get("kind") == devices[0].device_kind:
            self.simulation.convolutions = self.before.get("convolutions")
        if "state/round" in stored:
            self._resume(stored)
            self._warn_of_missing_updates()
            if stored["complete"] and self.before["rounds"] == self.saved:
                return dataclasses.replace(self._result(self.before["status"]), summary=self.before)
        return None

    @contextlib.contextmanager
    def saved_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except files.StorageError:
            raise
        except BaseException:
            has_changed = self.has_unsaved_rounds() or self.saved != self.resumed_from
            with contextlib.suppress(files.StorageError):  # It would hide the first error.
                if has_changed and not self.has_ended:
                    self.save("interrupted")
            raise

    def start(self, pretrained: Path | None) -> None:
        """Gives it a state, unless it has resumed or pre-training diverges."""
        if self.state is not None:
            return
        self.save("running")
        try:
            with self._turn_to_write(pretrained):
                weights = pretraining.pretrain(self.simulation, pretrained, shown=self.shown)
        except DivergedInPretraining:
            return
        self.state = self.simulation.start(weights)
        if self.simulation.starts_trained:
            self.history.base_rate = self.simulation.evaluate(self.state)["attack_success"]
            if self.simulation.plan.attack.has_backdoor and jax.tree.leaves(self.state.attack):
                self.first = jax.tree.map(np.array, self.state.weights)

    def add(self, state: State, rounds: list[Metrics], progress: Progress | None = None) -> None:
        """Takes in the rounds of a dispatch, with the state after them."""
        self.state, rows = state, self.history.rows
        if self.folder and len(rows) == (self.resumed_from or 0):
            self._require_unchanged()
        self._save_updates(rounds)
        rows += [{k: v for k, v in row.items() if k != "updates"} for row in rounds]
        for metrics in rounds:
            if progress:
                progress.advance(metrics)
            if self.callback:
                self.callback(dict(metrics))

    def end(self) -> Result:
        """Saves it as finished or diverged."""
        state, status = None if self.history.diverged else self.state, "diverged"
        if state is not None:
            status = "finished"
            if self.first is not None:  # The attack may have learnt its trigger since.
                first = self.simulation.plan.placement.put(self.first)
                scores = self.simulation.evaluate(dataclasses.replace(state, weights=first))
                self.history.base_rate = scores["attack_success"]
        self.has_ended = True
        return self.save(status) or self._result(status)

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

    def _train(self) -> None:
        total, done = self.simulation.experiment.rounds, len(self.history.rows)
        with (
            Progress("Round", total, done=done, shown=self.shown) as progress,
            interruption.deferred(self.has_unsaved_rounds if self.folder else None) as check,
        ):
            while (left := self.left) and self.state:
                state, self.state = self.state, None  # The round takes its memory.
                self.add(*self.simulation.steps(state, left, donate=True), progress)
                if self.timer.is_due and self.left:
                    self.save("running")
                check()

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

    def has_unsaved_rounds(self) -> bool:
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

    def save(self, status: str) -> Result | None:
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
        of_inputs = {"scaling": model.scaling, "tokens": model.tokens}
        stored = {name: np.array(values) for name, values in of_inputs.items() if values}
        if found := self.simulation.dataset.encoding:
            stored["encoding"] = np.array(encoding.as_json(found))
        return (
            archive.flatten({"state": self.state, "first": self.first})
            | self.history.arrays()
            | sizes
            | stored
        )
