"""Compiles rounds for H100s that are not there, and fails if one misses a limit.

Every figure is calculated from the compiled program. None is measured.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from absl import app, flags, logging

import fljax
from benchmarks.compiled import rounds
from experiments.fitness import checks
from fljax.engine import forms

CASES = flags.DEFINE_multi_enum("case", [*rounds.CASES, "methods"], [*rounds.CASES, "methods"], "")
CARDS = flags.DEFINE_multi_integer("cards", [1, 8], "How many.", lower_bound=1, upper_bound=8)
FORMS = flags.DEFINE_multi_string("form", [], "Of convolutions. Default: all that a card times.")
_LEAST_USEFUL, _MOST_WAITS = 0.8, 1 / 8
_COLUMNS = "{:<9}{:>6} {:<9}{:>6}{:>8}{:>11}{:>7}{:>8}{:>9}{:>10}{:>10}"


def _round(name: str, cards: int) -> Iterator[str]:
    """Prints a row for each form, and yields what is missed."""
    case, leanest = rounds.CASES[name], math.inf
    runs = rounds.simulations(case, cards)
    for form in FORMS.value or forms.candidates(runs[0].plan):
        x = rounds.measure(runs, form)
        leanest = min(leanest, x.written)
        # The inverter's steps depend on the model, so FLIP has no calculated time.
        whole = ("", "") if name == "flip" else (f"{x.useful:.0%}", f"{1e3 * x.seconds:.1f} ms")
        step = (x.lanes, x.kernels, f"{x.written / 1e6:.1f} MB", f"{x.waits:.3g}")
        sizes = (f"{size / 1e9:.1f} GB" for size in (x.peak, x.estimate))
        print(_COLUMNS.format(name, cards, form, *step, whole[0], *sizes, whole[1]), flush=True)
        if x.waits > _MOST_WAITS:
            yield f"{name} waits too often"
        if x.estimate < x.peak:
            yield f"{name} needs more memory than its estimate"
        if case.is_full and cards == 1 and x.useful < _LEAST_USEFUL:
            yield f"{name} has too few useful steps"
    if cards == 1 and leanest > case.most_written:
        yield f"{name} writes too much"


def _methods(cards: int) -> Iterator[str]:
    """Each built-in method once, three to a round."""
    kinds: dict[str, dict[str, Any]] = {"aggregator": {}, "attack": {}, "defense": {}}
    for check in checks.checks(short=False):
        if check.job != "defends":
            ((kind, value),) = check.fields.items()
            kinds[kind][check.method] = value
    for three in itertools.zip_longest(*(x.items() for x in kinds.values())):
        fields = {kind: x[1] for kind, x in zip(kinds, three, strict=True) if x}
        name = ", ".join(x[0] for x in three if x)
        run = fljax.Simulation(fljax.Experiment(attackers=2, **fields), devices=cards)
        peak, estimate = rounds.memory(run.lower().compile(), [run])
        print(f"{cards}: {peak / 1e9:.2f} GB, estimated {estimate / 1e9:.2f}: {name}", flush=True)
        if estimate < peak:
            yield f"{name} need more memory than their estimate"
        jax.clear_caches()


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    jax.config.update("jax_platforms", "cpu")
    print(f"Calculated for the H100 with jax {jax.__version__}. Bytes are a lane's, in a step.")
    heads = "Round,Cards,Form,Lanes,Kernels,Written,Waits,Useful,Peak,Estimate,Time"
    print(_COLUMNS.format(*heads.split(",")))
    missed: list[str] = []
    for name, cards in itertools.product(CASES.value, CARDS.value):
        with rounds.on_cards(cards):
            missed += _methods(cards) if name == "methods" else _round(name, cards)
    if missed:
        raise SystemExit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    app.run(main)
