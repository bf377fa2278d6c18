"""A row for each run: read from a sweep's folder, and kept in `experiments/results`."""

from pathlib import Path
from typing import Any

import pandas as pd

import fljax
from experiments.papers import methods, settings
from experiments.papers.settings import Fields, Size
from fljax.engine.experiment import write_value
from fljax.storage.summary import WINDOW

KEPT = Path(__file__).parents[1] / "results"
RATES = ("accuracy", "attack_success")
_FIGURES = (*RATES, "attack_success_worst", *(f"{name}@0" for name in RATES))


def of_sweep(folder: Path, preset: str, size: Size) -> pd.DataFrame:
    """Its runs that have ended. `@0` is without the threshold; `flags` is what the row sets."""
    records: list[dict[str, Any]] = []
    runs, known = pd.read_csv(folder / "runs.csv"), methods.rows(preset, size)
    for run in runs[runs["status"].isin(["finished", "diverged"])].to_dict("records"):
        last = fljax.load(folder / run["folder"]).metrics.tail(
            WINDOW * (run["status"] == "finished")
        )
        run |= {f"{name}@0": last.get(f"{name}@0.0", last[name]).mean() for name in RATES}
        records.append(run | {"flags": " ".join(as_flags(known[run["row"]]))})
    table = pd.DataFrame(records, columns=["row", "seed", "status", *_FIGURES, "flags"])
    return table.assign(preset=preset, size=size)


def keep(table: pd.DataFrame, preset: str, size: Size) -> None:
    """Adds these runs to the kept ones, beside the flags that they share."""
    file = KEPT / f"{preset}.{size}.csv"
    merged = pd.concat([*([pd.read_csv(file)] if file.exists() else []), table])
    merged = merged.drop(columns=["preset", "size"]).drop_duplicates(["row", "seed"], keep="last")
    merged.sort_values(["row", "seed"]).to_csv(file, index=False, float_format="%.5f")
    file.with_suffix(".flags").write_text("\n".join(as_flags(settings.fields(preset, size))) + "\n")


def keep_bounds(table: pd.DataFrame, size: Size) -> None:
    """Replaces the figures of FLIP's theory."""
    table.to_csv(KEPT / f"flip_logistic_bounds.{size}.csv", index=False, float_format="%.1f")


def kept() -> pd.DataFrame:
    tables = []
    for file in sorted(KEPT.glob("*.csv")):
        table, (preset, size) = pd.read_csv(file), file.stem.split(".")
        tables.append(table.assign(preset=table.get("preset", preset), size=size))
    return pd.concat(tables)


def as_flags(fields: Fields) -> list[str]:
    return [f"--{name}={write_value(value)}" for name, value in fields.items()]
