"""Federated learning under attack, simulated fast in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fljax.engine.experiment import Experiment
    from fljax.engine.hosts import connect
    from fljax.engine.simulation import Simulation
    from fljax.study.compilation import keep_compiled_programs
    from fljax.study.loading import load
    from fljax.study.result import Result
    from fljax.study.runner import run
    from fljax.study.scans.scan import scan
    from fljax.study.scans.verdict import Scan
    from fljax.study.sweeps.report import report
    from fljax.study.sweeps.sweep import sweep

__all__ = [
    "Experiment",
    "Result",
    "Scan",
    "Simulation",
    "connect",
    "keep_compiled_programs",
    "load",
    "report",
    "run",
    "scan",
    "sweep",
]

# Names load on first use, so that `fljax --help` does not wait for JAX.
_HOMES = {
    "Experiment": "engine.experiment",
    "Result": "study.result",
    "Scan": "study.scans.verdict",
    "Simulation": "engine.simulation",
    "connect": "engine.hosts",
    "keep_compiled_programs": "study.compilation",
    "load": "study.loading",
    "report": "study.sweeps.report",
    "run": "study.runner",
    "scan": "study.scans.scan",
    "sweep": "study.sweeps.sweep",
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
