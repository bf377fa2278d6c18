"""The model that `init_from` names: an earlier run, a file, or a tree of weights."""

import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from fljax import archive, spelling
from fljax.models import Model, Weights, weight_files
from fljax.values import require


class FirstModel(NamedTuple):
    given: Any  # A file or a tree.
    name: str
    was_normalized: bool | None = None  # Only a run says so.

    @classmethod
    def find(cls, origin: Any) -> Self | None:
        """None if `init_from` is not set."""
        if not (name := spell(origin)):
            return None
        if hasattr(origin, "trained_weights"):
            return cls(origin.trained_weights(), name, origin.settings["normalize"] == "True")
        if not isinstance(origin, str | os.PathLike):
            return cls(origin, name)
        spelling.refuse_placeholder(str(origin), "init_from")
        path = Path(name)
        if path.name != archive.CHECKPOINT and (
            path.is_file() or path.suffix in weight_files.SUFFIXES
        ):
            return cls(path, name)
        remedy = "init_from takes a file of weights, or the folder of a run that has a checkpoint."
        stored = archive.read(path if path.is_file() else path / archive.CHECKPOINT, remedy)
        return cls(weight_files.in_checkpoint(stored), name, "scaling" in stored)

    def normalize(self, wanted: bool | None) -> bool | None:
        """The experiment's setting. An earlier run's model works only with its own."""
        require(
            None in (wanted, self.was_normalized) or wanted == self.was_normalized,
            f"The model in {self.name} was trained with normalize={self.was_normalized}, so it "
            f"cannot go on with normalize={wanted}.",
        )
        return self.was_normalized if wanted is None else wanted

    def weights(self, model: Model) -> Weights:
        fitted = weight_files.fitted(model, self.given, self.name)
        finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fitted))
        require(finite, f"The model in {self.name} has diverged, so init_from cannot use it.")
        return fitted


def spell(origin: Any) -> str:
    """For `config.flags`."""
    if isinstance(origin, str | os.PathLike | None):
        return str(Path(origin).expanduser().absolute()) if origin else ""
    return spelling.placeholder(origin)
