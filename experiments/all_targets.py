"""The tables of `all_targets` in docs/results.md. A stopped command goes on where it was."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from absl import app, flags, logging

import fljax
from fljax.storage.summary import WINDOW
from fljax.study.presets import PRESETS, Fields
from fljax.values import require, suggest

_PARTS = ["standard", "lasting", "attacks"]
PARTS = flags.DEFINE_multi_enum("part", _PARTS, _PARTS, "Only these tables.")
MNIST = flags.DEFINE_string("mnist", "mnist", "Where MNIST is, if it is not fetched by name.")
FASHION = flags.DEFINE_string("fashion", "fashion_mnist", "The same for Fashion-MNIST.")
SEEDS = flags.DEFINE_multi_integer("seed", None, "Only these, of 0 to 2.", 0, 2)
ROWS = flags.DEFINE_multi_string("row", None, "Only these rows of the chosen part.")
TINY = flags.DEFINE_boolean("tiny", False, "Only checks the script, on the embedded digits.")
OUT = flags.DEFINE_string("out", "runs/all_targets", "The folder for the runs.")

# Target, row and column, by seed. No value was chosen on these.
FINAL = {0: (5, 23, 2), 1: (0, 1, 9), 2: (9, 11, 17)}

_LONG, _LATE = 200, 50
_TINY: Fields = {"data": "mnist_5k", "model": "logistic", "clients": 20, "pretrain_rounds": 2}
_DEFENCES: dict[str, Fields] = {
    # Honest clients train and scale as under the defence, and the server repairs nothing.
    "Control": {"defense": "all_targets(steps=1, images=1, faint_images=0, repair_steps=0)"},
    "`all_targets`": {"defense": "all_targets"},
    "`lin`": {"defense": "lin"},
    "`flip`": {"defense": "flip"},
    "FLAME": {"aggregator": "flame", "local_epochs": 2},
    "FLTrust": {"aggregator": "fltrust", "local_epochs": 2},
}
_PAIR = ("Control", "`all_targets`")
_ATTACKS = {
    **{name: name + "({place})" for name in ("dba", "badnets", "neurotoxin")},
    "a3fl": "a3fl({place}, search_epochs=5)",
    "three_d_fed": "three_d_fed({place}, mask_noise=0.01)",
    "layer_critical": "layer_critical({place}, strength=0.5)",
    "all_targets_adaptive": "all_targets_adaptive({place})",
    **{name: name + "(target={target})" for name in ("blended", "sig", "wanet", "iba")},
}


def standard() -> Iterator[Sequence[str]]:
    yield "Data", "Attack", "Seed", "Base rate", *_PAIR
    fashion = {"data": FASHION.value, "pretrain_rounds": 80}
    rows = {"dba": ("MNIST", "dba", {}), "fashion": ("Fashion-MNIST", "dba", fashion)}
    rows |= {name: ("MNIST", name, {}) for name in ("blended", "sig", "wanet", "iba")}
    for row, seed in itertools.product(_chosen(rows), SEEDS.value or FINAL):
        data, attack, fields = rows[row]
        runs = [_run(row, name, attack, seed, fields) for name in _PAIR]
        base_rate = _percent(runs[0].summary["base_rate"])
        yield data, f"`{attack}`", str(seed), base_rate, *(_cell(run.metrics) for run in runs)


def lasting() -> Iterator[Sequence[str]]:
    yield "Attack", "Seed", *_PAIR, f"Its highest of the last {_LATE} rounds"
    attacks, fields = ("dba", "all_targets_adaptive"), {"server_lr": 1.0, "rounds": _LONG}
    for attack, seed in itertools.product(_chosen(attacks), SEEDS.value or FINAL):
        runs = [_run(f"lasting-{attack}", name, attack, seed, fields) for name in _PAIR]
        highest = _percent(runs[1].metrics["attack_success"][-_LATE:].max())
        yield f"`{attack}`", str(seed), *(_cell(run.metrics) for run in runs), highest


def attacks() -> Iterator[Sequence[str]]:
    columns: dict[str, Fields] = {f"`{name}`": {"attack": _attack(name, 0)} for name in _ATTACKS}
    # The last of the four shots is in the first of the rounds that count.
    start = _setting({})["rounds"] - WINDOW - 5
    columns["Single-shot"] = {"attack": _attack("dba", 0), "schedule": f"single_shot({start=})"}
    yield "Defence", *columns
    for name in _chosen(_DEFENCES):
        yield name, *_sweep(f"attacks-{name}", _DEFENCES[name] | {"seed": 0}, columns)


def _attack(name: str, seed: int) -> str:
    target, row, col = FINAL[seed]
    return _ATTACKS[name].format(target=target, place=f"{target=}, {row=}, {col=}")


def _setting(fields: Fields) -> Fields:
    fields = PRESETS["standard"] | {"data": MNIST.value} | fields
    return fields | _TINY | {"rounds": fields["rounds"] // 4} if TINY.value else fields


def _folder(name: str) -> Path:
    return Path(
        OUT.value, "tiny" * TINY.value, "".join(c for c in name if c.isalnum() or c in "-_")
    )


def _chosen(names: Iterable[str]) -> list[str]:
    known = {name.strip("`"): name for name in names}
    for row in ROWS.value or ():
        require(row in known, f"The table has no row {row!r}. {suggest(row, known)}")
    return [known[row] for row in ROWS.value or known]


def _run(row: str, defence: str, attack: str, seed: int, fields: Fields) -> fljax.Result:
    fields = fields | _DEFENCES[defence] | {"seed": seed, "attack": _attack(attack, seed)}
    return fljax.run(fljax.Experiment(**_setting(fields)), out=_folder(f"{row}-{defence}-{seed}"))


def _sweep(name: str, fields: Fields, columns: dict[str, Fields]) -> list[str]:
    """A cell for each column."""
    folder = _folder(name)
    table = fljax.sweep(_setting(fields), rows=columns, out=folder)
    problems = table[table["failed"] + table["refused"] > 0]
    require(problems.empty, "; ".join(problems["row"] + ": " + problems["reason"]))
    runs = pd.read_csv(folder / "runs.csv").set_index("row")["folder"]
    return [_cell(fljax.load(folder / runs[column]).metrics) for column in columns]


def _cell(metrics: pd.DataFrame) -> str:
    """Accuracy / attack success (its worst), over the last rounds."""
    accuracy, success = (metrics[name][-WINDOW:] for name in ("accuracy", "attack_success"))
    if accuracy.isna().any():
        return "diverged"
    return f"{_percent(accuracy.mean())} / {_percent(success.mean())} ({100 * success.max():.1f})"


def _percent(rate: Any) -> str:
    return f"{100 * rate:.2f}"


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # JAX lists each backend that it does not find.
    fljax.keep_compiled_programs()
    tables = {table.__name__: table for table in (standard, lasting, attacks)}
    try:
        for part in PARTS.value:
            head, *body = tables[part]()
            for row in (head, ["---"] * len(head), *body):
                print(f"| {' | '.join(row)} |")
            print(flush=True)
    except ValueError as error:
        raise app.UsageError(str(error), exitcode=2) from None


if __name__ == "__main__":
    app.run(main)
