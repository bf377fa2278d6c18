"""What a run returns, and its summary."""

import dataclasses
import importlib.metadata
import math
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fljax.engine.round import Roster
from fljax.engine.simulation import Metrics, Simulation
from fljax.engine.state import State
from fljax.models import Params

FORMAT = 1
WINDOW = 10  # Attack success can swing from round to round, so one round says little.
_FIRST_COLUMNS = ["round", "accuracy", "attack_success", "loss", "seconds"]


@dataclasses.dataclass(frozen=True)
class Result:
    """A run's outcome. The tables and the summary are those of its folder."""

    metrics: pd.DataFrame = dataclasses.field(repr=False)
    clients: pd.DataFrame = dataclasses.field(repr=False)
    summary: dict[str, Any]
    simulation: Simulation = dataclasses.field(repr=False)
    state: State | None = dataclasses.field(repr=False)  # None if pre-training diverged.
    folder: Path | None = None

    @property
    def params(self) -> Params:
        """The final global model's parameters."""
        return None if self.state is None else self.state.params


def metrics_table(history: Sequence[Metrics]) -> pd.DataFrame:
    """A row for each round."""
    if not history:
        return pd.DataFrame(columns=[*_FIRST_COLUMNS, "collapsed"])
    table = pd.DataFrame(history).drop(columns=["clients", "diverged"])
    return table.astype({"collapsed": "Int8"})


def clients_table(history: Sequence[Metrics]) -> pd.DataFrame:
    """A row for each sampled client and round."""
    rosters = [
        {"round": np.full_like(m["clients"]["client"], m["round"]), **m["clients"]} for m in history
    ]
    columns = {
        name: np.concatenate([roster[name] for roster in rosters] or [[]])
        for name in ("round", *Roster._fields)
    }
    return pd.DataFrame(columns).astype({"attacker": int, "accepted": int})


def summarize(
    simulation: Simulation, metrics: pd.DataFrame, clients: pd.DataFrame, status: str
) -> dict[str, Any]:
    """The content of `summary.json`. Only a finished run has headline figures."""
    rounds, devices = len(metrics), simulation.plan.placement.devices
    recent = metrics.tail(WINDOW if status == "finished" else 0)
    summary: dict[str, Any] = {"format": FORMAT, "status": status, "rounds": rounds}
    for name, worst in (("accuracy", min), ("attack_success", max)):
        values = recent[name].dropna().tolist()
        summary[name] = math.fsum(values) / len(values) if values else None
        summary[f"{name}_worst"] = worst(values, default=None)
        summary[f"{name}_last"] = values[-1] if values else None
    return summary | {
        **_detection(clients),
        "units": f"Rates are fractions. Accuracy and attack success: the last {WINDOW} rounds.",
        "diverged_at": rounds if status == "diverged" else None,
        "collapsed_at": _collapsed_at(metrics),
        "empty_clients": int(np.sum(simulation.client_sizes == 0)),
        "seconds": float(metrics["seconds"].sum()),
        "resumed_from": None,
        "versions": {
            "python": platform.python_version(),
            **{
                name: importlib.metadata.version(name) for name in ("fljax", "jax", "flax", "optax")
            },
        },
        "device": {"kind": devices[0].device_kind, "count": len(devices)},
    }


def _detection(clients: pd.DataFrame) -> dict[str, float | None]:
    """How the rule treated the attackers' updates and the honest ones, over all rounds."""
    attacker, rejected = clients["attacker"] == 1, clients["accepted"] == 0
    weight = clients["weight"].astype(float)
    has_share = attacker.any() and weight.notna().all() and weight.sum() > 0
    rates = {
        "attackers_rejected": rejected[attacker].mean(),
        "honest_rejected": rejected[~attacker].mean(),
        "attacker_weight": weight[attacker].sum() / weight.sum() if has_share else math.nan,
    }
    return {name: None if math.isnan(rate) else float(rate) for name, rate in rates.items()}


def _collapsed_at(metrics: pd.DataFrame) -> int | None:
    """The round since which the model has given every test input the same class."""
    evaluated = metrics.dropna(subset="collapsed")[::-1]
    since = evaluated["round"][evaluated["collapsed"].astype(bool).cummin()]
    return int(since.min()) if len(since) else None


def percent(fraction: float | None) -> str:
    """A rate as the screen and the report show it."""
    return "n/a" if fraction is None or math.isnan(fraction) else f"{100 * fraction:.2f} %"


def verdict(summary: dict[str, Any]) -> str:
    """The outcome in a sentence or two."""
    if summary["status"] == "diverged":
        when = f"round {summary['diverged_at']}" if summary["diverged_at"] else "pre-training"
        return f"Diverged in {when}, so there is no result. A lower learning rate may help."
    text = f"accuracy {percent(summary['accuracy'])}"
    if summary["attack_success"] is not None:
        worst = percent(summary["attack_success_worst"])
        text += f", attack success {percent(summary['attack_success'])} (worst round {worst})"
    count = min(WINDOW, summary["rounds"])
    text = f"{f'Mean of the last {count} rounds' if count > 1 else 'Round 1'}: {text}."
    if summary["attackers_rejected"] is not None and (
        summary["attackers_rejected"] or summary["honest_rejected"]
    ):
        text += (
            f" The rule rejected {percent(summary['attackers_rejected'])} of the attackers' "
            f"updates and {percent(summary['honest_rejected'])} of the honest ones."
        )
    if summary["collapsed_at"]:
        text += (
            f" Collapsed: since round {summary['collapsed_at']} the model gives every test input "
            "the same class, so these figures say nothing about a defence."
        )
    return text
