"""What each built-in method must do under default flags. A new one joins by itself."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

import fljax
from fljax.aggregators import Aggregator
from fljax.attacks import Attack, EdgeCase, Semantic
from fljax.defenses import Defense
from fljax.storage.identity import folder_name, identify, mark
from fljax.study.presets import Fields
from fljax.training.augment import NoAugment
from fljax.values import require

_COST = 0.15  # The most accuracy that a rule or defence may cost.
_HARM = 0.01  # The least that an untargeted attack must cost,
_GAIN = 0.15  # and the least that a rule must win back.
_TAKES_HOLD = 0.8  # The least success of a backdoor. A rule must halve it.

SPELT = {  # These have an argument without a default.
    "robust_lr": "robust_lr(theta=4)",
    "chain": "chain(nnm, median)",
    "dp_fedavg": "dp_fedavg(noise=0.02)",  # Ten clients cannot bear the noise of real privacy.
    "mix": "mix(label_flip, lie)",
    "deepsight": "deepsight(samples=256)",  # Reduced, as is the next.
    "indicator": "indicator(count=200, epochs=20)",
    "a3fl": "a3fl(search_epochs=10)",  # Reduced: its 200 passes take half an hour.
}
_DEFENSE_CHAIN = "chain(mixup, all_targets)"
_SPELT_SHORT = {"flip_adaptive": "flip_adaptive(steps=40)"}
_SPELT_SHORT |= {"iba": "iba(generator_epochs=1, epochs=1)"}
_SPELT_SHORT |= {"wanet": "wanet(s=4)"}  # A linear model cannot see a fainter warp.
# A linear model would hide too short an update of FLTrust's server, and bears too small an f.
# robust_lr, semantic and the chain of defences fail on one.
_NEVER_LINEAR = ("fltrust", "trimmed_mean", "robust_lr", "semantic", _DEFENSE_CHAIN)
_NOISE: Fields = {"attack": "gaussian"}  # A rule for arbitrary updates must stop it.
_CLAIMS: dict[str, Fields] = {
    "bulyan": _NOISE | {"attackers": 2},  # The most that it allows among 10.
    "afa": _NOISE | {"attackers": 3},  # As in its paper.
    "bucketing": _NOISE | {"attackers": 2, "aggregator": "chain(bucketing, median)"},
    "foolsgold": {"attack": "ipm(epsilon=2)"},  # Sybils, who all send the same.
    "robust_lr": {"attack": "badnets", "attackers": 2},
    **{name: {"attack": "badnets"} for name in ("flame", "multi_metrics", "auror")},
    # Skewed clients hide the attackers from these four.
    "deepsight": {"attack": "badnets(poison=0.9)", "partition": "iid"},
    **{
        name: {"attack": "badnets", "attackers": 1, "partition": "iid"}
        for name in ("flare", "alignins")
    },
    "rflbat": {
        "attack": "badnets",
        "attackers": 9,
        "partition": "iid",
        "clients": 30,
        "clients_per_round": 30,
    },
    "indicator": {"attack": "badnets", "attackers": 2},
    # Its verdict comes in round 21, and the model must survive until then.
    "fldetector": {"attack": "gaussian(sigma=0.4)", "attackers": 2, "rounds": 60},
    "crfl": {"attack": "badnets", "pretrain_rounds": 20, "schedule": "single_shot(start=14)"},
}
_CLAIMS_SHORT: dict[str, Fields] = {  # A linear model bears more noise.
    "fldetector": {"attack": "gaussian(sigma=3)", "attackers": 2, "rounds": 100}
}
_SETTINGS: dict[str, Fields] = {
    "fldetector": {"clients": 10},  # It needs all in every round.
    "indicator": {"local_epochs": 5},  # Honest clients must train long enough to forget its images.
}
_OWN_SPELLING = {"indicator": "indicator(count=100, epochs=20, lr=0.02)"}
_NOT_SHORT = ("indicator",)  # It needs `cnn`, on which its four runs take minutes.
_PASS_IF_SHORT = (("multi_metrics", "learns"), ("iba", "attacks"))
EXCEPTIONS = {
    ("krum", "learns"): "It uses one client, which holds few of the classes.",
    ("bulyan", "learns"): "At its largest f, it averages 2 of the 10 values in each coordinate.",
    ("caf", "learns"): "At f = 4, it filters until the weight of only 2 updates is left.",
    ("robust_lr", "learns"): "It reverses each weight on whose sign these skewed clients disagree.",
    ("multi_metrics", "learns"): "It keeps 3 of the 10 updates, which hold few of the classes.",
    ("indicator", "learns"): "It also drops honest models that have not forgotten its images.",
    ("iba", "attacks"): "It needs more than 30 rounds to learn its trigger on a new model.",
    ("auror", "defends"): "Two clusters of skewed clients need not be the attackers and the rest.",
    ("semantic", "attacks"): "Thick strokes are a vague feature, and it gets 4 of the 6 held out.",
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
    may_fail: bool = False  # Whether it is among the exceptions.

    def passes(self, own: Figures, control: Figures) -> bool:
        if self.job == "learns":
            return own.accuracy >= control.accuracy - _COST
        has_backdoor = Attack.resolve(self.fields["attack"]).has_backdoor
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
    spelt = SPELT | _OWN_SPELLING | (_SPELT_SHORT if short else {})
    for check in _checks(spelt, _CLAIMS | (_CLAIMS_SHORT if short else {})):
        if short and check.method in _NOT_SHORT:
            continue
        model: Fields = {"model": "logistic"} if short and check.method not in _NEVER_LINEAR else {}
        model |= {"eval_every": 5} if short and check.method == "iba" else {}  # Its tests are slow.
        name = check.method, check.job
        may_fail = name in EXCEPTIONS and not (short and name in _PASS_IF_SHORT)
        yield Check(*name, check.fields | model, check.control | model, may_fail)


def _checks(spelt: dict[str, str], claims: dict[str, Fields]) -> Iterator[Check]:
    for family in (Aggregator, Defense):
        for name in [name for name in family.named if name not in ("fedavg", "none")]:
            name = _DEFENSE_CHAIN if (family, name) == (Defense, "chain") else name
            setting = _SETTINGS.get(name, {})
            own = {family.kind: spelt.get(name, name)} | setting
            yield Check(name, "learns", own, setting)
            if family is Aggregator:
                fields = own | claims.get(name, _NOISE)
                control = {k: v for k, v in fields.items() if k != "aggregator"}
                yield Check(name, "defends", fields, control)
    for name in [name for name in Attack.named if name not in ("none", "sentence")]:  # No text.
        made = {"edge_case": _edge_case, "semantic": _semantic}
        attack = made[name]() if name in made else spelt.get(name, name)
        yield Check(name, "attacks", {"attack": attack}, {})


def measure(fields: Fields, seed: int, out: Path | None = None) -> Figures:
    """`out` gets a folder for each experiment, and a new one when a method is revised."""
    simulation = fljax.Simulation(fljax.Experiment(seed=seed, **fields), devices=1)
    identity = identify(simulation)
    folder = out and out / folder_name(
        identity, ("attack", "aggregator", "defense"), mark(identity)
    )
    summary = fljax.run(simulation.experiment, out=folder, devices=1, progress=False).summary
    require(not summary["not_attacked"], f"{as_flags(fields)}: the attack never reached the rule.")
    return Figures(*(math.nan if summary[k] is None else summary[k] for k in Figures._fields))


def _edge_case() -> Any:
    """Its rare inputs are sevens in black on white."""
    inputs, labels = fljax.data.load("mnist_5k").train
    return EdgeCase(inputs=255 - inputs[labels == 7])


def _semantic() -> Any:
    """Its rare feature is the thickest ones among the digit 1."""
    inputs, labels = fljax.data.load("mnist_5k").train
    rows = np.argsort(-inputs.sum(axis=(1, 2, 3), dtype=int) * (labels == 1), kind="stable")[
        :30
    ].tolist()
    return Semantic(
        rows=tuple(x for x in rows if x not in rows[::5]),
        test_rows=tuple(rows[::5]),
        views=NoAugment(),
    )


def as_flags(fields: Fields) -> str:
    return " ".join(f"--{k}={v.brief() if isinstance(v, Attack) else v}" for k, v in fields.items())
