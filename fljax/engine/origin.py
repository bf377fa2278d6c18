"""The earlier run that `init_from` names: its folder or, from Python, its result."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fljax import spelling
from fljax.engine import archive
from fljax.models import Model, Weights
from fljax.values import require


def weights(origin: Any, model: Model) -> Weights | None:
    """Its last model, which must be of this kind; None if there is no such run."""
    if origin is None or origin == "":
        return None
    if isinstance(origin, str | os.PathLike):
        spelling.refuse_placeholder(str(origin), "init_from")
        remedy = "init_from takes the folder of a run that has a checkpoint."
        stored = archive.stored_weights(
            archive.read(Path(spell(origin), archive.CHECKPOINT), remedy)
        )
    else:
        require(hasattr(origin, "trained_weights"), "init_from takes a run's folder or its result.")
        stored = origin.trained_weights()
    fitted = archive.fit_weights(model, stored, spell(origin))
    finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fitted))
    require(finite, f"The model in {spell(origin)} has diverged, so init_from cannot use it.")
    return fitted


def spell(origin: Any) -> str:
    """For `config.flags`."""
    if isinstance(origin, str | os.PathLike | None):
        return str(Path(origin).expanduser().absolute()) if origin else ""
    return spelling.placeholder(origin)
