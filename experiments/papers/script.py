"""The flags and the work of a script that makes one table."""

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from absl import app, flags, logging

import fljax
from experiments.papers import methods, results, settings
from fljax.storage.folder import SWEEP
from fljax.storage.manifest import Manifest
from fljax.values import require, suggest

DATASET = flags.DEFINE_string("dataset", None, "The paper's data set. Default: the table's first.")
DATA = flags.DEFINE_string("data", None, "Where that data set is, if it is not fetched by name.")
SETTING = flags.DEFINE_enum("setting", "reduced", settings.SIZES, "The paper's, or a smaller one.")
SEEDS = flags.DEFINE_multi_integer("seed", [0], "Give it once for each seed.", lower_bound=0)
ROWS = flags.DEFINE_multi_string("row", [], "Trains only the rows that are given so.")
OUT = flags.DEFINE_string("out", "runs/papers", "Gets a sweep for each preset, setting and seed.")
KEEP = flags.DEFINE_boolean("keep", False, "Adds the figures to experiments/results.")


class Table(abc.ABC):
    """One table of a paper."""

    presets: Mapping[str, str]  # By data set.

    @abc.abstractmethod
    def row_names(self) -> Sequence[str]:
        """What it needs of `methods.rows`."""

    @abc.abstractmethod
    def markdown(self, runs: pd.DataFrame) -> str:
        """Our figures from these runs, beside the published ones."""

    def main(self, arguments: Sequence[str]) -> None:
        logging.set_verbosity(logging.WARNING)  # JAX lists each backend that it does not find.
        fljax.keep_compiled_programs()
        try:
            require(len(arguments) == 1, f"Unexpected argument {' '.join(arguments[1:])!r}.")
            print(self.markdown(self.measure()))
        except ValueError as error:
            raise app.UsageError(str(error), exitcode=2) from None

    def measure(self) -> pd.DataFrame:
        dataset = DATASET.value or next(iter(self.presets))
        require(dataset in self.presets, f"Unknown data set. {suggest(dataset, self.presets)}")
        return train(self.presets[dataset], self.row_names())


def shared_fields(preset: str) -> dict[str, Any]:
    """What the flags make of the preset."""
    fields = settings.fields(preset, size())
    require(
        DATA.value or fields["data"] not in ("femnist", "purchase"),
        f"fljax cannot fetch {fields['data']}. Name its file or folder with --data.",
    )
    return fields | {"data": DATA.value or fields["data"]}


def train(preset: str, names: Sequence[str]) -> pd.DataFrame:
    """Trains what is missing of these rows, and returns all runs of the chosen seeds."""
    known, tables = methods.rows(preset, size()), []
    for name in ROWS.value:
        require(name in names, f"The table has no row {name!r}. {suggest(name, names)}")
    for seed in SEEDS.value:
        # A sweep for each seed lets cheap rows have more seeds than dear ones.
        folder = Path(OUT.value, f"{preset}-{size()}", f"seed{seed}").expanduser()
        earlier = Manifest.read(folder).axes["row"] if (folder / SWEEP).exists() else []
        rows = {name: known[name] for name in (*earlier, *(ROWS.value or names))}
        swept = fljax.sweep(shared_fields(preset), rows=rows, seed=seed, out=folder)
        problems = swept[swept["failed"] + swept["refused"] > 0]
        require(problems.empty, "; ".join(problems["row"] + ": " + problems["reason"]))
        tables.append(results.of_sweep(folder, preset, size()))
    if KEEP.value:
        results.keep(pd.concat(tables), preset, size())
    return pd.concat(tables)


def size() -> Any:
    return SETTING.value
