"""The tables of `all_targets` in docs/results.md. A stopped command goes on where it was."""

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
ROWS = flags.DEFINE_multi_string("row", None, "Only these rows of `attacks`.")
TINY = flags.DEFINE_boolean("tiny", False, "Only checks the script, on the embedded digits.")
OUT = flags.DEFINE_string("out", "runs/all_targets", "The folder for the runs.")

# Target, row and column, by seed. No value was chosen on these.
FINAL = {0: (5, 23, 2), 1: (0, 1, 9), 2: (9, 11, 17)}

_LONG, _LATE = 200, 50
_SHORT: Fields = {"server_lr": 1.0, "rounds": 20}  # Attacks take hold sooner at this rate.
_TINY: Fields = {"data": "mnist_5k", "model": "logistic", "clients": 20, "pretrain_rounds": 2}
_DEFENCES: dict[str, Fields] = {
    "No defence": {},
    "`all_targets`": {"defense": "all_targets"},
    "`lin`": {"defense": "lin"},
    "`flip`": {"defense": "flip"},
    "FLAME": {"aggregator": "flame"},
    "FLTrust": {"aggregator": "fltrust"},
}


def standard() -> Iterator[Sequence[str]]:
    yield "Data", "Seed", "Trigger", "Base rate", "No defence", "`all_targets`"
    for name, fields in (("MNIST", {}), ("Fashion-MNIST", _fashion())):
        for seed in SEEDS.value or FINAL:
            # On MNIST the same run goes on for `lasting`.
            longer = {"rounds": _LONG} if name == "MNIST" else {}
            plain = _run(f"{name}-none", seed, fields)
            defended = _run(name, seed, fields | longer | {"defense": "all_targets"})
            cells = [_cell(run.metrics[: len(plain.metrics)]) for run in (plain, defended)]
            yield name, str(seed), _place(seed), _percent(plain.summary["base_rate"]), *cells


def lasting() -> Iterator[Sequence[str]]:
    yield "Server rate", "Rounds", "Seed", "`all_targets`", f"Highest of the last {_LATE} rounds"
    for name, fields in (("MNIST", {"rounds": _LONG}), ("MNIST-rate1", {"server_lr": 1.0})):
        for seed in SEEDS.value or FINAL:
            run = _run(name, seed, fields | {"defense": "all_targets"})
            highest = _percent(run.metrics["attack_success"][-_LATE:].max())
            setting = (run.settings[field] for field in ("server_lr", "rounds", "seed"))
            yield *setting, _cell(run.metrics), highest


def attacks() -> Iterator[Sequence[str]]:
    place, target = _place(0), FINAL[0][0]
    continuous = {
        "`dba`": f"dba({place})",
        "`badnets`": f"badnets({place})",
        "`neurotoxin`": f"neurotoxin({place})",
        "`a3fl`": f"a3fl({place}, search_epochs=5)",
        "`blended`": f"blended(target={target})",
        "Adaptive": f"all_targets_adaptive({place})",
    }
    columns: dict[str, Fields] = {name: {"attack": text} for name, text in continuous.items()}
    # The last of the four shots is in round 11, the first of those that count.
    columns["Single-shot"] = {"attack": f"dba({place})", "schedule": "single_shot(start=5)"}
    yield "Defence", *columns
    for name in _chosen(_DEFENCES):
        yield name, *_sweep(f"attacks-{name}", _SHORT | _DEFENCES[name] | {"seed": 0}, columns)


def _place(seed: int) -> str:
    return "target={}, row={}, col={}".format(*FINAL[seed])


def _fashion() -> Fields:
    return {"data": FASHION.value, "pretrain_rounds": 80}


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


def _run(name: str, seed: int, fields: Fields) -> fljax.Result:
    settings = _setting(fields | {"seed": seed, "attack": f"dba({_place(seed)})"})
    return fljax.run(fljax.Experiment(**settings), out=_folder(f"{name}-{seed}"))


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
