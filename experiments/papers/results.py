"""A row for each run: read from a sweep's folder, and kept in `experiments/results`."""

import json
from collections.abc import Mapping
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
_FIGURES = (*RATES, "attack_success_worst", *(f"{name}@0" for name in RATES), "rise", "rise@0")
LATE = 30  # Rounds. `rise` is attack success in the last 10 of them, less that in the first 10.


def of_sweep(folder: Path, preset: str, size: Size) -> pd.DataFrame:
    """Its runs that have ended. `@0` is without the threshold; `flags` is what the row sets."""
    records: list[dict[str, Any]] = []
    runs, known = pd.read_csv(folder / "runs.csv"), methods.rows(preset, size)
    for run in runs[runs["status"].isin(["finished", "diverged"])].to_dict("records"):
        own = folder / run["folder"]
        late = fljax.load(own).metrics.tail(LATE * (run["status"] == "finished"))
        bare = {name: late.get(f"{name}@0.0", late[name]) for name in RATES}
        run |= {f"{name}@0": rates.tail(WINDOW).mean() for name, rates in bare.items()}
        for name, rates in (("rise", late["attack_success"]), ("rise@0", bare["attack_success"])):
            run[name] = rates.tail(WINDOW).mean() - rates.head(WINDOW).mean()
        run["revisions"] = revisions(json.loads((own / "summary.json").read_bytes())["experiment"])
        records.append(run | {"flags": " ".join(as_flags(known[run["row"]]))})
    table = pd.DataFrame(
        records, columns=["row", "seed", "status", *_FIGURES, "revisions", "flags"]
    )
    return table.assign(preset=preset, size=size)


def revisions(identity: Mapping[str, str]) -> str:
    """Of the methods that made a run."""
    later = [text for name, text in identity.items() if name.endswith(" revision")]
    return ", ".join([*later, "the rest 1"]) if later else "all 1"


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
