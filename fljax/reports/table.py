"""The figures of a sweep: by run, and by cell."""

import itertools
import math
from pathlib import Path
from typing import Any

import pandas as pd
from scipy import special

from fljax.storage.manifest import Manifest

RATES = ("accuracy", "attack_success")
DOUBTS = ("collapsed", "not_attacked")  # Such runs have figures, which show no defence.
PROBLEMS = ("diverged", *DOUBTS, "failed", "refused", "pending")
_AVERAGED: tuple[str, ...] = (
    "base_rate",
    "attacker_weight",
    "attackers_rejected",
    "honest_rejected",
)
_AVERAGED += ("detection_auc", "balanced_accuracy", "macro_f1")
_FIGURES = (*RATES, "attack_success_worst", *_AVERAGED, "rejected", "lifespan", "seconds")


def runs(manifest: Manifest, folder: Path) -> pd.DataFrame:
    """A row for each run. Only a finished one has figures."""
    records = []
    for entry in manifest.runs:
        status, summary = entry.outcome(folder)
        finished = summary if status == "finished" else {}
        when = f"round {summary['diverged_at']}" if summary.get("diverged_at") else "pre-training"
        records.append(
            entry.labels
            | {"seed": entry.seed, "status": status}
            | {name: finished.get(name) for name in _FIGURES}
            | {"collapsed": int(bool(finished.get("collapsed_at")))}
            | {"not_attacked": int(bool(finished.get("not_attacked")))}
            | {
                "reason": f"Diverged in {when}."
                if status == "diverged"
                else summary.get("reason", "")
            }
            | {"folder": entry.name and f"runs/{entry.name}"}
        )
    return pd.DataFrame(records).astype(dict.fromkeys(_FIGURES, float))


def by_cell(manifest: Manifest, runs: pd.DataFrame) -> dict[tuple[str, ...], pd.DataFrame]:
    """The runs of each cell, indexed by seed, in the order of the axes."""
    if not manifest.axes:
        return {(): runs.set_index("seed")}
    groups = dict(iter(runs.set_index("seed").groupby(list(manifest.axes))))
    return {labels: groups[labels] for labels in itertools.product(*manifest.axes.values())}


def cells(manifest: Manifest, runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each cell: the content of `table.csv`."""
    groups, records = by_cell(manifest, runs), []
    for labels, own in groups.items():
        record: dict[str, Any] = dict(zip(manifest.axes, labels, strict=True))
        control = groups[tuple((record | manifest.control).values())]
        record |= {"seeds": int((own["status"] == "finished").sum())}
        for name in RATES:
            record |= {name: own[name].mean(), f"{name}_std": own[name].std()}
        for name in RATES:
            paired = (own[name] - control[name]).dropna()
            record |= _interval(f"{name}_diff", paired[:0] if control is own else paired)
        record["attack_success_worst"] = own["attack_success_worst"].max()
        record |= {name: own[name].mean() for name in _AVERAGED}
        record |= {name: int((own["status"] == name).sum()) for name in PROBLEMS}
        record |= {name: int(own[name].sum()) for name in DOUBTS}
        records.append(record | {"reason": next(filter(None, own["reason"]), "")})
    return _with_worst_cases(manifest, pd.DataFrame(records))


def _interval(name: str, differences: pd.Series) -> dict[str, float]:
    """The mean, and Student's 95 % interval, which takes two seeds."""
    count, mean = len(differences), differences.mean()
    half = special.stdtrit(count - 1, 0.975) * differences.sem() if count > 1 else math.nan
    return {name: mean, f"{name}_low": mean - half, f"{name}_high": mean + half, f"{name}_n": count}


def _with_worst_cases(manifest: Manifest, cells: pd.DataFrame) -> pd.DataFrame:
    """Over the attacks of each row. It is unknown while one of them has a run without figures."""
    others = [cells[name] for name in manifest.axes if name != "attack"] or [cells.index * 0]
    attacked = cells["attack"] != manifest.no_attack if "attack" in cells else cells.index >= 0
    missing = attacked & (cells[["diverged", "failed", "pending"]].sum(axis=1) > 0)
    known = ~missing.groupby(others).transform("any")
    worst = {
        f"worst_case_{name}": cells[name]
        .where(attacked)
        .groupby(others)
        .transform(how)
        .where(known)
        for name, how in zip(RATES, ("min", "max"), strict=True)
    }
    return cells.assign(**worst)[[*cells.columns[:-1], *worst, "reason"]]
