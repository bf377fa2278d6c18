"""Federated learning under attack, simulated fast in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fljax.engine.experiment import Experiment
    from fljax.engine.simulation import Simulation
    from fljax.study.result import Result
    from fljax.study.runner import run

__all__ = ["Experiment", "Result", "Simulation", "run"]

# Names load on first use, so that `fljax --help` does not wait for JAX.
_HOMES = {
    "Experiment": "engine.experiment",
    "Result": "study.result",
    "Simulation": "engine.simulation",
    "run": "study.runner",
}
_PACKAGES = ("aggregators", "attacks", "data", "defenses", "inversion", "models", "training")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"fljax.{_HOMES[name]}"), name)
    if name in _PACKAGES:
        return importlib.import_module(f"fljax.{name}")
    raise AttributeError(f"module 'fljax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_PACKAGES]
