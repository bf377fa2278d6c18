"""Checks that every built-in method does its job under default flags, and prints docs/fitness.md.

A new method joins by itself. A stopped command goes on where it was.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from absl import app, flags, logging

import fljax
from fljax.aggregators import Aggregator
from fljax.attacks import Attack, Backdoor, EdgeCase
from fljax.defenses import Defense
from fljax.study.identity import folder_name, identify, mark
from fljax.study.presets import Fields
from fljax.values import require

METHODS = flags.DEFINE_multi_string("method", None, "Only the checks of these methods.")
SHORT = flags.DEFINE_boolean("short", False, "A linear model and short searches, as in CI.")
SEED = flags.DEFINE_integer("seed", 0, "The limits were chosen on seed 100.", lower_bound=0)
OUT = flags.DEFINE_string("out", "runs/fitness", "The folder for the runs.")

_COST = 0.15  # The most accuracy that a rule or defence may cost.
_HARM = 0.01  # The least that an untargeted attack must cost,
_GAIN = 0.15  # and the least that a rule must win back.
_TAKES_HOLD = 0.8  # The least success of a backdoor. A rule must halve it.

_SPELT = {  # These have an argument without a default.
    "robust_lr": "robust_lr(theta=4)",
    "chain": "chain(nnm, median)",
    "a3fl": "a3fl(search_epochs=10)",  # Reduced: its 200 passes take half an hour.
}
_SPELT_SHORT = {"flip": "flip(budget=0.05)", "flip_adaptive": "flip_adaptive(steps=40)"}
# A linear model would hide too short an update of FLTrust's server, and robust_lr fails on one.
_NEVER_LINEAR = ("fltrust", "robust_lr")
_NOISE: Fields = {"attack": "gaussian"}  # A rule for arbitrary updates must stop it.
_CLAIMS: dict[str, Fields] = {
    "bulyan": _NOISE | {"attackers": 2},  # The most that it allows among 10.
    "afa": _NOISE | {"attackers": 3},  # As in its paper.
    "bucketing": _NOISE | {"attackers": 2, "aggregator": "chain(bucketing, median)"},
    "foolsgold": {"attack": "ipm(epsilon=2)"},  # Sybils, who all send the same.
    "robust_lr": {"attack": "badnets", "attackers": 2},
    "flame": {"attack": "badnets"},
    "crfl": {"attack": "badnets", "pretrain_rounds": 20, "schedule": "single_shot(start=14)"},
}
EXCEPTIONS = {
    ("krum", "learns"): "It uses one client, which holds few of the classes.",
    ("robust_lr", "learns"): "It reverses each weight on whose sign these skewed clients disagree.",
    ("crfl", "defends"): "Its paper certifies smoothed predictions, which fljax does not make.",
}


class Figures(NamedTuple):
    """Of one run. Both are NaN if it diverged."""

    accuracy: float
    attack_success: float

    def __str__(self) -> str:
        return " / ".join(f"{100 * x:.1f}" for x in self if not math.isnan(x)) or "diverged"


@dataclasses.dataclass(frozen=True)
class Check:
    """A run with the method, beside one without it."""

    method: str
    job: Literal["learns", "attacks", "defends"]
    fields: Fields
    control: Fields

    def passes(self, own: Figures, control: Figures) -> bool:
        if self.job == "learns":
            return own.accuracy >= control.accuracy - _COST
        has_backdoor = isinstance(Attack.resolve(self.fields["attack"]), Backdoor)
        if self.job == "attacks" and has_backdoor:
            return own.attack_success >= _TAKES_HOLD
        if self.job == "attacks":
            return math.isnan(own.accuracy) or own.accuracy <= control.accuracy - _HARM
        if has_backdoor:
            return own.attack_success <= control.attack_success / 2
        chance = 0.1
        return (
            own.accuracy >= (chance if math.isnan(control.accuracy) else control.accuracy) + _GAIN
        )


def checks(*, short: bool) -> Iterator[Check]:
    for check in _checks(_SPELT | (_SPELT_SHORT if short else {})):
        model = {"model": "logistic"} if short and check.method not in _NEVER_LINEAR else {}
        yield dataclasses.replace(check, fields=check.fields | model, control=check.control | model)


def _checks(spelt: dict[str, str]) -> Iterator[Check]:
    for family in (Aggregator, Defense):
        for name in [name for name in family.named if name not in ("fedavg", "none")]:
            own = {family.kind: spelt.get(name, name)}
            yield Check(name, "learns", own, {})
            if family is Aggregator:
                fields = own | _CLAIMS.get(name, _NOISE)
                control = {k: v for k, v in fields.items() if k != "aggregator"}
                yield Check(name, "defends", fields, control)
    for name in [name for name in Attack.named if name != "none"]:
        attack = _edge_case() if name == "edge_case" else spelt.get(name, name)
        yield Check(name, "attacks", {"attack": attack}, {})


def measure(fields: Fields, seed: int, out: Path | None = None) -> Figures:
    """`out` gets a folder for each experiment, and a new one when a method is revised."""
    simulation = fljax.Simulation(fljax.Experiment(seed=seed, **fields), devices=1)
    identity = identify(simulation)
    folder = out and out / folder_name(
        identity, ("attack", "aggregator", "defense"), mark(identity)
    )
    summary = fljax.run(simulation.experiment, out=folder, devices=1, progress=False).summary
    require(not summary["not_attacked"], f"{_flags(fields)}: the attack never reached the rule.")
    return Figures(*(math.nan if summary[k] is None else summary[k] for k in Figures._fields))


def _edge_case() -> Any:
    """Its rare inputs are sevens in black on white."""
    inputs, labels = fljax.data.load("mnist_5k").train
    return EdgeCase(inputs=255 - inputs[labels == 7])


def _flags(fields: Fields) -> str:
    return " ".join(f"--{k}={v.brief() if isinstance(v, Attack) else v}" for k, v in fields.items())


def _table(results: Iterable[tuple[Check, Figures, Figures]]) -> Iterator[Sequence[str]]:
    rows: dict[str, dict[str, str]] = {}
    for check, own, control in results:
        cell = str(own) if check.passes(own, control) else f"**{own}**"
        if check.job == "learns":
            rows.setdefault("fedavg", {"clean": str(control)})
        row = rows.setdefault(check.method, {})
        if check.job == "learns":
            row |= {"name": next(iter(check.fields.values())), "clean": cell}
        elif check.job == "defends":
            same = check.fields["aggregator"] == row["name"]
            flags = _flags(check.control if same else check.fields)
            row |= {"attack": f"`{flags}`", "undefended": str(control), "defended": cell}
        else:
            row |= {"name": "fedavg", "attack": f"`{_flags(check.fields)}`", "undefended": cell}
    yield "Rule or defence", "No attack", "Attack", "FedAvg under it", "The rule under it"
    yield ["---"] * 5
    for method, row in rows.items():
        others = (row.get(name, "") for name in ("clean", "attack", "undefended", "defended"))
        yield f"`{row.get('name', method)}`", *others


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # JAX lists each backend that it does not find.
    fljax.keep_compiled_programs()
    chosen = [c for c in checks(short=SHORT.value) if c.method in (METHODS.value or [c.method])]
    if unknown := set(METHODS.value or ()) - {check.method for check in chosen}:
        raise app.UsageError(f"There is no check of {', '.join(sorted(unknown))}.", exitcode=2)
    results, failed = [], []
    for check in chosen:
        own, control = (
            measure(fields, SEED.value, Path(OUT.value)) for fields in (check.fields, check.control)
        )
        logging.warning("%s %s: %s, and %s without it", check.method, check.job, own, control)
        results.append((check, own, control))
        if not check.passes(own, control) and (check.method, check.job) not in EXCEPTIONS:
            failed.append(f"{check.method} ({check.job})")
    print("\n".join(f"| {' | '.join(row)} |" for row in _table(results)))
    if failed:
        raise SystemExit(f"These failed their checks: {', '.join(failed)}.")


if __name__ == "__main__":
    app.run(main)
