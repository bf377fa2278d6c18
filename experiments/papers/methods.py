"""The fields that each row sets. Tables on one preset share their runs by these names."""

import itertools

from experiments.papers.settings import Fields, Size
from fljax.study.presets import PRESETS

RULES = {
    "FedAvg": "fedavg",
    "Multi-Krum": "multi_krum(f=6)",
    "Trimmed mean": "trimmed_mean(f=6)",
    "Median": "median",
    "AFA": "afa",
}
BASES = {"LIE": "lie(formula='plato')", "Min-Max": "min_max", "Min-Sum": "min_sum"}
PARTS = {"OBLIVION": "", "prioritisation": ", smooth=False", "smoothing": ", prioritize=False"}

# Each round has 4 attackers, but Bulyan allows only f = 2 among 10.
_BASELINES: dict[str, Fields] = {
    "No defence": {},
    "DP": {"aggregator": "weak_dp(tau=inf, sigma=0.01)"},
    "Trimmed mean": {"aggregator": "trimmed_mean(f=4)"},
    "RFA": {"aggregator": "rfa(init='mean')", "weighting": "samples"},
    "Clip and perturb": {"aggregator": "crfl"},
    "FLAME": {"aggregator": "flame"},
    "Krum": {"aggregator": "krum(f=4)"},
    "Bulyan Krum": {"aggregator": "bulyan(f=2)"},
    "Bulyan trimmed mean": {"aggregator": "bulyan(f=2, base='trimmed_mean')"},
    "FoolsGold": {"aggregator": "foolsgold"},
    "Median": {"aggregator": "median"},
    "FLTrust": {"aggregator": "fltrust"},
    "DnC": {"aggregator": "dnc(f=4)"},
    "Mixup": {"defense": "mixup"},
    "Cutout": {"defense": "cutout"},
}
FLIP_BASELINES = (
    "Krum",
    "Bulyan Krum",
    "RFA",
    "Trimmed mean",
    "Bulyan trimmed mean",
    "FoolsGold",
    "Median",
    "FLTrust",
    "DnC",
)


def cell(rule: str, base: str | None = None, part: str | None = None) -> str:
    """The name of a row in OBLIVION's tables."""
    return f"{rule}: {' with '.join(filter(None, (base, part))) or 'no attack'}"


def rows(preset: str, size: Size) -> dict[str, Fields]:
    """All that the preset's tables use."""
    return _untargeted() if preset.startswith("oblivion") else _backdoor(preset, size)


def _untargeted() -> dict[str, Fields]:
    attacks: dict[tuple[str, ...], str] = {(): "none"} | {(k,): v for k, v in BASES.items()}
    for base, part in itertools.product(BASES, PARTS):
        attacks[base, part] = f"oblivion(base={BASES[base]}{PARTS[part]})"
    return {
        cell(rule, *name): {"aggregator": RULES[rule], "attack": attack}
        for rule, (name, attack) in itertools.product(RULES, attacks.items())
    }


def _backdoor(preset: str, size: Size) -> dict[str, Fields]:
    data, attack = (PRESETS[preset][name] for name in ("data", "attack"))
    flip = f"constants='{data}'" + ", budget=0.01" * (size == "tiny")
    lin = "server_steps=2, client_steps=2" if size == "tiny" else ""
    adaptive = f"flip_adaptive(base={attack}{', steps=2' * (size == 'tiny')})"
    return _BASELINES | {
        "Lin et al.": {"defense": f"lin({lin})"},
        "FLIP": {"defense": f"flip({flip})"},
        "FLIP as released": {"defense": f"flip(variant='released', {flip})"},
        "FLIP by pairs": {"defense": f"flip(goals='pairs', {flip})"},
        "FLIP without its boost": {"defense": f"flip(boost=1, {flip})"},
        "FLIP with ABS": {"defense": f"flip(inverter=abs, {flip})"},
        "FLIP with nothing stamped": {"defense": f"flip(stamped=0, {flip})"},
        "No defence, adaptive attack": {"attack": adaptive},
        "FLIP, adaptive attack": {"defense": f"flip({flip})", "attack": adaptive},
    }
