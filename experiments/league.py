"""Every rule and defence against a spread of attacks: the table of docs/choosing.md.

A stopped command goes on where it was, and a new method adds only its own row.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from absl import app, flags, logging

import fljax
from experiments.fitness.checks import SPELT
from fljax.aggregators import Aggregator
from fljax.defenses import Defense
from fljax.reports.table_layout import troubles

MODEL = flags.DEFINE_string("model", "logistic", "The default is reduced: cnn takes many hours.")
ROWS = flags.DEFINE_multi_string("only", None, "Only the rows of these names.")
SEEDS = flags.DEFINE_integer("seeds", 3, "Seeds to run, from 0.", lower_bound=1)
OUT = flags.DEFINE_string("out", "runs/league", "The folder of the sweep.")

# fldetector needs every client in every round, and bulyan allows 2 attackers among 10.
SETTING = {"clients": 10, "attackers": 2}
BACKDOOR = "badnets"
ATTACKS = ["none", "ipm(epsilon=10)", "min_max", "label_flip", BACKDOOR]
_SPELT = SPELT | {
    "nnm": "chain(nnm, trimmed_mean)",
    "bucketing": "chain(bucketing, median)",
    "arc": "chain(arc, nnm, trimmed_mean)",
}


def rows() -> dict[str, dict[str, Any]]:
    """The fields that each row sets."""
    methods = {
        _SPELT.get(name, name): {family.kind: _SPELT.get(name, name)}
        for family in (Aggregator, Defense)
        for name in family.named
        if name not in ("chain", "none")
    }
    return methods | {"fedavg --local_epochs=2": {"local_epochs": 2}}


def markdown(cells: pd.DataFrame) -> Iterator[str]:
    """A row that lacks a figure comes last."""

    def text(cell: Any, rate: str = "accuracy") -> str:
        mean, spread = 100 * cell[rate], 100 * cell[f"{rate}_std"]
        figure = f"{mean:.1f} ± {spread:.1f}" if cell["seeds"] > 1 else f"{mean:.1f}"
        return "; ".join(filter(None, [figure * bool(cell["seeds"]), troubles(cell)]))

    attacks = " | ".join(f"`{name}`" for name in ATTACKS)
    yield f"| Method | Worst case | {attacks} | Its attack success |"
    yield "|---" * (len(ATTACKS) + 3) + "|"
    ranked = cells.sort_values("worst_case_accuracy", ascending=False, kind="stable")
    for name, own in ranked.groupby("row", sort=False):
        row = own.set_index("attack").to_dict("index")
        worst = row[BACKDOOR]["worst_case_accuracy"]
        figures = [*(text(row[x]) for x in ATTACKS), text(row[BACKDOOR], "attack_success")]
        line = [f"`{name}`", "diverged" if pd.isna(worst) else f"{100 * worst:.1f}", *figures]
        yield f"| {' | '.join(line)} |"


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # JAX lists each backend that it does not find.
    fljax.keep_compiled_programs()
    known = rows()
    if unknown := set(ROWS.value or ()) - known.keys():
        raise app.UsageError(f"There is no row {', '.join(sorted(unknown))}.", exitcode=2)
    cells = fljax.sweep(
        SETTING | {"model": MODEL.value},
        rows={name: known[name] for name in ROWS.value or known},
        attack=ATTACKS,
        seeds=SEEDS.value,
        devices=1,
        out=OUT.value,
    )
    print("\n".join(markdown(cells)))


if __name__ == "__main__":
    app.run(main)
