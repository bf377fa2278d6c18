"""The figures of a sweep: by run, and by cell."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from fljax.reports import ablations
from fljax.reports.sweep_runs import Run, Sweep

RATES = ("accuracy", "attack_success")
DOUBTS = ("collapsed", "not_attacked")  # Such runs have figures, which show no defence.
LOSSES = ("diverged", "failed", "pending")  # What such runs would show is unknown.
PROBLEMS = ("diverged", *DOUBTS, "failed", "refused", "pending")
_AVERAGED: tuple[str, ...] = ("base_rate", "attacker_weight", "attackers_rejected")
_AVERAGED += ("honest_rejected", "detection_auc", "balanced_accuracy", "macro_f1")
_TRENDS = tuple(f"{name}_trend" for name in RATES)
_FIGURES = (*RATES, "attack_success_worst", *_AVERAGED, "rejected", "lifespan", "seconds")


class Paired(NamedTuple):
    """A mean difference over the seeds, with Student's 95 % interval, which takes two seeds."""

    mean: float
    low: float
    high: float
    n: int

    @classmethod
    def of(cls, name: str, own: Sequence[Run], others: Sequence[Run]) -> "Paired":
        theirs = {run.seed: run.figure(name) for run in others}
        pairs = ((run.figure(name), theirs.get(run.seed)) for run in own)
        differences = [a - b for a, b in pairs if a is not None and b is not None]
        mean, count = _mean(differences), len(differences)
        half = scipy.special.stdtrit(count - 1, 0.975) * _std(differences) / math.sqrt(count or 1)
        return cls(mean, mean - half, mean + half, count)


def runs(sweep: Sweep, base: Path | None = None) -> pd.DataFrame:
    """A row for each run, with its folder as seen from `base`."""
    records = [
        {axis: run.labels[axis] for axis in sweep.axes}
        | {"seed": run.seed, "status": run.status}
        | {name: run.figure(name) for name in _FIGURES}
        | {name: int(has(run, name)) for name in DOUBTS}
        | {"reason": _reason(run)}
        | {"folder": os.path.relpath(run.folder, base) if run.folder else ""}
        | {name: run.figure(name) for name in _TRENDS}
        for run in sweep.shown
    ]
    return pd.DataFrame(records).astype(dict.fromkeys((*_FIGURES, *_TRENDS), float))


def has(run: Run, problem: str) -> bool:
    """Whether a run has one of `PROBLEMS`."""
    return run.status == problem or bool(run.figure(problem.replace("collapsed", "collapsed_at")))


def cells(sweep: Sweep) -> pd.DataFrame:
    """A row for each of `sweep.cells`: the content of `table.csv`."""
    records = []
    for cell, own in sweep.cells.items():
        controls = sweep.controls(cell)
        record: dict[str, Any] = sweep.labels(cell)
        record["seeds"] = sum(run.status == "finished" for run in own)
        for name in RATES:
            record |= {name: _mean(known(own, name)), f"{name}_std": _std(known(own, name))}
        for name in RATES:
            paired = Paired.of(name, own, [] if controls is own else controls)
            ends = ("", "_low", "_high", "_n")
            record |= {f"{name}_diff{end}": x for end, x in zip(ends, paired, strict=True)}
        record["attack_success_worst"] = max(known(own, "attack_success_worst"), default=math.nan)
        record |= {name: _mean(known(own, name)) for name in _AVERAGED}
        records.append(record | {name: sum(has(run, name) for run in own) for name in PROBLEMS})
    table = _with_worst_cases(sweep, pd.DataFrame(records))
    table["reason"] = [next(filter(None, map(_reason, own)), "") for own in sweep.cells.values()]
    for name in (*_TRENDS, "lifespan", "lifespan_ended"):
        table[name] = [_mean(known(own, name)) for own in sweep.cells.values()]
    for variable in ablations.variables(sweep):
        values = pd.Series([variable.values.get(cell, math.nan) for cell in sweep.cells])
        if not values.equals(pd.to_numeric(table[variable.axis], errors="coerce").astype(float)):
            table[variable.name + "_value" * (variable.name in table)] = values
    return table


def known(runs: Sequence[Run], name: str) -> list[float]:
    """This figure of each run that has it."""
    return [value for run in runs if (value := run.figure(name)) is not None]


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values) if values else math.nan


def _std(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else math.nan


def _reason(run: Run) -> str:
    if run.status != "diverged":
        return run.summary.get("reason", "")
    when = run.summary["diverged_at"]
    return f"Diverged in {f'round {when}' if when else 'pre-training'}."


def _with_worst_cases(sweep: Sweep, cells: pd.DataFrame) -> pd.DataFrame:
    """Over the attacks of each row. It is unknown while one of them has a run without figures."""
    others = [cells[name] for name in sweep.axes if name != "attack"] or [cells.index * 0]
    attacked = cells["attack"] != sweep.no_attack if "attack" in cells else cells.index >= 0
    not_run = cells[["seeds", *PROBLEMS]].sum(axis=1) == 0
    missing = attacked & (not_run | (cells[list(LOSSES)].sum(axis=1) > 0))
    is_known = ~missing.groupby(others).transform("any")
    worst = {
        f"worst_case_{name}": cells[name]
        .where(attacked)
        .groupby(others)
        .transform(how)
        .where(is_known)
        for name, how in zip(RATES, ("min", "max"), strict=True)
    }
    return cells.assign(**worst)
