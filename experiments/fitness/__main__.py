"""Checks that every built-in method does its job, and prints the table of docs/fitness.md.

A stopped command goes on where it was.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from absl import app, flags, logging

import fljax
from experiments.fitness.checks import Check, Figures, as_flags, checks, measure

METHODS = flags.DEFINE_multi_string("method", None, "Only the checks of these methods.")
SHORT = flags.DEFINE_boolean("short", False, "A linear model and short searches, as in CI.")
SEED = flags.DEFINE_integer("seed", 0, "The limits were chosen on seed 100.", lower_bound=0)
OUT = flags.DEFINE_string("out", "runs/fitness", "The folder for the runs.")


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
            flags = as_flags(check.control if same else check.fields)
            row |= {"attack": f"`{flags}`", "undefended": str(control), "defended": cell}
        else:
            row |= {"name": "fedavg", "attack": f"`{as_flags(check.fields)}`", "undefended": cell}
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
        if not check.passes(own, control) and not check.may_fail:
            failed.append(f"{check.method} ({check.job})")
    print("\n".join(f"| {' | '.join(row)} |" for row in _table(results)))
    if failed:
        raise SystemExit(f"These failed their checks: {', '.join(failed)}.")


if __name__ == "__main__":
    app.run(main)
