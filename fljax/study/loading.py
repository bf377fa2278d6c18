"""Opens the folder of a run."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import pandas as pd

from fljax import data
from fljax.engine import archive
from fljax.engine.experiment import Experiment, check_names, read_value, source_of
from fljax.engine.simulation import Simulation
from fljax.engine.state import State
from fljax.models import Model, Weights
from fljax.study import folder as names
from fljax.study.identity import identify
from fljax.study.result import Result, Source
from fljax.values import SettingError, require


def load(folder: str | os.PathLike[str], **objects: Any) -> Result:
    """The result that a folder holds, with its model.

    Nothing that the folder names is read or imported until `model`, `predict`, `simulation` or
    `state` is used.

    Args:
        objects: The fields of the experiment that flags cannot spell, such as `model=Net()`, or
            `data=` for files that have moved.
    """
    check_names(objects)
    path = Path(folder).expanduser()
    require(
        not (path / names.SWEEP).exists(),
        f"{path} holds a sweep. Its runs are the folders in {path / 'runs'}.",
    )
    summary = names.read_summary(path)
    if summary is None:
        raise SettingError(f"{path} is not the folder of a run: it has no {names.SUMMARY}.")
    del summary["experiment"]
    try:
        metrics, clients = (pd.read_csv(path / name) for name in (names.METRICS, names.CLIENTS))
        metrics = metrics.astype({"collapsed": "Int8"})
        lines = (path / names.FLAGS).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError, KeyError) as error:
        raise SettingError(f"Cannot read the run in {path}: {error}") from None
    flags = (line.removeprefix("--").partition("=") for line in lines if line.startswith("--"))
    settings = {name: text for name, _, text in flags}
    triggers = archive.read(file) if (file := path / names.TRIGGERS).exists() else {}
    stored = _Stored(path, settings, objects)
    source = Source(stored.weights, stored.model, stored.dataset, stored.simulation, stored.state)
    return Result(metrics, clients, summary, settings, triggers, source, path)


@dataclasses.dataclass
class _Stored:
    path: Path
    settings: dict[str, str]
    objects: dict[str, Any]

    @functools.cached_property
    def _checkpoint(self) -> dict[str, Any] | None:
        file = self.path / archive.CHECKPOINT
        return archive.read(file) if file.exists() else None

    @functools.cached_property
    def _fields(self) -> dict[str, Any]:
        check_names(self.settings)
        missing = {"data", "model"} - self.settings.keys() - self.objects.keys()
        require(not missing, f"{self.path / names.FLAGS} lacks --{', --'.join(sorted(missing))}.")
        return {name: read_value(name, text) for name, text in self.settings.items()} | self.objects

    def weights(self) -> Weights | None:
        return archive.stored_weights(self._checkpoint) if self._checkpoint else None

    def model(self) -> Model:
        if not self._checkpoint:
            return self.simulation().plan.model
        shape, classes = (self._checkpoint[name].tolist() for name in ("input_shape", "classes"))
        precision = Experiment(precision=self._fields.get("precision", "float32")).precision
        model = Model.resolve(self._fields["model"], tuple(shape), classes, precision)
        archive.fit_weights(model, archive.stored_weights(self._checkpoint), self.path)
        return model

    def dataset(self) -> data.Dataset:
        return data.load(*source_of(self._fields))

    def simulation(self) -> Simulation:
        return Simulation(Experiment(**self._fields))

    def state(self, simulation: Simulation) -> State | None:
        folder = names.RunFolder(self.path, identify(simulation), simulation.experiment.rounds)
        checkpoint = folder.checkpoint()
        return simulation.restore(archive.under("state", checkpoint)) if checkpoint else None
