"""Turns what a round recorded and scored into its row of `metrics.csv`."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from fljax.engine.evaluation import Scores
from fljax.engine.playing import Played

Metrics = dict[str, Any]

_RATES = ("accuracy", "attack_success", "rejected")
_LARGEST_EXPONENT = 700  # Beyond it, a float overflows.


class Columns(NamedTuple):
    """The settings that decide what a row holds."""

    extra_thresholds: tuple[float, ...]
    has_perplexity: bool
    keep_updates: int | None

    def named(self, scores: Scores | None) -> dict[str, float]:
        """The scores by their columns, or NaN for each."""
        suffixes = ["", *(f"@{value}" for value in self.extra_thresholds)]
        names = ["collapsed", "loss", *(name + suffix for suffix in suffixes for name in _RATES)]
        names += ["perplexity"] * self.has_perplexity
        if scores is None:
            return dict.fromkeys(names, math.nan)
        rates = zip(*(getattr(scores, name).rates() for name in _RATES), strict=True)
        values = [float(scores.constant), float(scores.loss), *itertools.chain(*rates)]
        values += [math.exp(min(float(scores.loss), _LARGEST_EXPONENT))] * self.has_perplexity
        return dict(zip(names, values, strict=True))

    def row(self, played: Played, measured: Scores | None) -> Metrics:
        """A test loss that is not finite counts as divergence."""
        roster, numbers, diverged, updates = played.record
        if measured and not math.isfinite(measured.loss):
            measured, diverged = None, True
        scores = self.named(measured)
        is_kept = self.keep_updates and played.number % self.keep_updates == 0
        return {
            "round": played.number,
            **{name: scores.pop(name) for name in ("accuracy", "attack_success", "loss")},
            "seconds": played.seconds,
            "attackers": int(roster.attacker.sum()),
            **scores,
            **{name: value.item() for name, value in numbers.items()},
            "diverged": bool(diverged),
            "clients": {k: v for k, v in roster._asdict().items() if v is not None},
            **({"updates": np.asarray(updates)} if is_kept else {}),
        }
