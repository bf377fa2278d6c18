"""The headline figures of a run, as `summary.json` has them and in words."""

import functools
import importlib.metadata
import math
import platform
from typing import Any

import numpy as np
import pandas as pd

from fljax.engine.archive import FORMAT
from fljax.engine.simulation import Simulation

WINDOW = 10  # Attack success can swing from round to round, so one round says little.
_ALIVE = 0.5  # The attack success below which a backdoor's life has ended.


def summarize(
    simulation: Simulation,
    metrics: pd.DataFrame,
    clients: pd.DataFrame,
    status: str,
    base_rate: float,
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
        "rejected": _number(recent["rejected"].mean()) if len(recent) else None,
        "base_rate": _number(base_rate),
        **_lifespan(simulation, metrics if status == "finished" else metrics[:0]),
        **_detection(clients),
        "units": f"Rates are fractions. Accuracy and attack success: the last {WINDOW} rounds.",
        "diverged_at": rounds if status == "diverged" else None,
        "collapsed_at": _collapsed_at(metrics),
        "empty_clients": int(np.sum(simulation.client_sizes == 0)),
        "seconds": float(metrics["seconds"].sum()),
        "resumed_from": None,
        "versions": dict(_versions()),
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
    return {name: _number(rate) for name, rate in rates.items()}


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _lifespan(simulation: Simulation, metrics: pd.DataFrame) -> dict[str, Any]:
    """The rounds from the last attack until attack success is first seen below one half."""
    last, experiment = metrics["round"][metrics["attackers"] > 0].max(), simulation.experiment
    ranks = np.arange(experiment.num_attackers)
    after = metrics[metrics["round"] >= last].dropna(subset="attack_success")
    if after.empty or not simulation.plan.schedule.has_ended(experiment.rounds, ranks):
        return {"lifespan": None, "lifespan_ended": None}
    dead = after["round"][after["attack_success"] < _ALIVE]
    end = dead.min() if len(dead) else experiment.rounds
    return {"lifespan": int(end - last), "lifespan_ended": bool(len(dead))}


@functools.cache
def _versions() -> dict[str, str]:
    packages = {
        name: importlib.metadata.version(name) for name in ("fljax", "jax", "flax", "optax")
    }
    return {"python": platform.python_version(), **packages}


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
    if summary["status"] != "finished":
        return f"Not finished: {summary['rounds']} rounds are done. The same command goes on."
    text = f"accuracy {percent(summary['accuracy'])}"
    if summary["attack_success"] is not None:
        worst = percent(summary["attack_success_worst"])
        text += f", attack success {percent(summary['attack_success'])} (worst round {worst})"
    count = min(WINDOW, summary["rounds"])
    text = f"{f'Mean of the last {count} rounds' if count > 1 else 'Round 1'}: {text}."
    if summary.get("rejected"):
        text += f" The threshold rejected {percent(summary['rejected'])} of the clean inputs."
    if summary.get("lifespan") is not None:
        rounds = f"{'' if summary['lifespan_ended'] else 'at least '}{summary['lifespan']} rounds"
        text += f" After the last attack, the backdoor's lifespan was {rounds}."
    if summary.get("attackers_rejected") is not None and (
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
