"""The cells of a sweep as a paper has them: a row for each method, a column for each attack."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fljax.reports.table import DOUBTS, PROBLEMS, RATES
from fljax.storage.manifest import ROW, Manifest
from fljax.storage.summary import WINDOW

TITLES = {"accuracy": "Accuracy", "attack_success": "Attack success"}
_SELF_EXPLAINING = (
    ROW,
    "attack",
    "defense",
    "aggregator",
    "model",
    "data",
    "partition",
    "schedule",
)
_HEADINGS = {ROW: "Method", "defense": "Defence", "aggregator": "Rule"}
_NOTHING = "–"
_MEANINGS = {
    "collapsed": "Collapsed: the model gives every test input the same class.",
    "not_attacked": "Not attacked: no attacker took part, or at least half of the attackers' "
    "updates were not finite and never reached the rule.",
}


class Block(NamedTuple):
    """One table of plain text."""

    title: str
    caption: str
    header: list[str]
    body: list[list[str]]  # Each row starts with its name.


@dataclasses.dataclass(frozen=True)
class Layout:
    manifest: Manifest
    cells: pd.DataFrame

    def row_of(self, cell: Mapping[str, Any]) -> str:
        """The name of the row that a cell or a run is in."""
        parts = [self._named(axis, cell[axis]) for axis in self._row_axes]
        return ", ".join(parts) or self._fixed("defense", "aggregator")

    def column_of(self, cell: Mapping[str, Any]) -> str:
        return cell["attack"] if "attack" in self.manifest.axes else self._fixed("attack")

    @functools.cached_property
    def grid(self) -> dict[str, dict[str, dict[str, Any]]]:
        """The cells by row and column."""
        rows: dict[str, dict[str, Any]] = {}
        for cell in self.cells.to_dict("records"):
            rows.setdefault(self.row_of(cell), {})[self.column_of(cell)] = cell
        return rows

    @property
    def columns(self) -> list[str]:
        return list(next(iter(self.grid.values())))

    @property
    def rates(self) -> list[str]:
        """Those that were measured."""
        return [name for name in RATES if name == "accuracy" or self.cells[name].notna().any()]

    def matrix(self, name: str) -> np.ndarray:
        """One figure by row and column, in per cent."""
        return 100 * np.array([[cell[name] for cell in row.values()] for row in self.grid.values()])

    def blocks(self) -> list[Block]:
        """Each rate, and then each one's differences from the control."""
        paired = [name for name in self.rates if self.cells[f"{name}_diff_n"].any()]
        return [*map(self._levels, self.rates), *map(self._differences, paired)]

    def notes(self) -> list[str]:
        """Why cells lack runs."""
        notes = []
        for name, row in self.grid.items():
            for reason in filter(None, dict.fromkeys(cell["reason"] for cell in row.values())):
                columns = [column for column, cell in row.items() if cell["reason"] == reason]
                where = "" if len(columns) == len(row) else f" against {', '.join(columns)}"
                notes.append(f"{name}{where}: {reason}")
        return notes + [_MEANINGS[name] for name in DOUBTS if self.cells[name].any()]

    @property
    def _row_axes(self) -> list[str]:
        return [axis for axis in self.manifest.axes if axis != "attack"]

    def _named(self, axis: str, label: str) -> str:
        return label if axis in _SELF_EXPLAINING else f"{axis}={label}"

    def _fixed(self, *fields: str) -> str:
        names = (self.manifest.settings.get(field, "by row") for field in fields)
        return ", ".join(name.partition("(")[0] for name in names)

    def _block(self, title: str, caption: str, name: str, text: Callable[[Any], str]) -> Block:
        corner = ", ".join(_HEADINGS.get(axis, axis) for axis in self._row_axes) or "Defence, Rule"
        columns = self.columns
        if name != "accuracy":  # An attack without a backdoor has no attack success.
            blank = self.cells[self.cells["seeds"] > 0].to_dict("records")
            blank = {self.column_of(cell) for cell in blank if math.isnan(cell[name])}
            blank -= {c for row in self.grid.values() for c in row if not math.isnan(row[c][name])}
            columns = [column for column in columns if column not in blank]
        body = [[label, *(text(row[c]) for c in columns)] for label, row in self.grid.items()]
        return Block(title, caption, [corner, *columns], body)

    def _levels(self, name: str) -> Block:
        caption = (
            f"Mean of each run's last {WINDOW} rounds; mean ± standard deviation over the seeds, "
            "with their number in brackets."
        )
        block = self._block(f"{TITLES[name]} (%)", caption, name, lambda cell: _level(name, cell))
        if len(set(block.header[1:]) - {self.manifest.no_attack}) > 1:
            block.header.append("Worst case")
            for line, row in zip(block.body, self.grid.values(), strict=True):
                line.append(_worst(name, row, self.manifest.no_attack))
        return block

    def _differences(self, name: str) -> Block:
        control = self.manifest.control
        names = ", ".join(self._named(axis, label) for axis, label in control.items())
        caption = (
            f"Paired by seed with the control, {names}; mean ± half the width of the 95 % "
            "interval, with the number of pairs in brackets."
        )

        def text(cell: Any) -> str:
            if control.items() <= cell.items():
                return _marked("control", doubts(cell))
            mean, high, count = (cell[f"{name}_diff{end}"] for end in ("", "_high", "_n"))
            other = self.grid[self.row_of(cell | control)][self.column_of(cell | control)]
            marks = (doubts(cell), doubts(other) and f"control {doubts(other)}")
            return (
                _marked(_figure(f"{100 * mean:+.2f}", high - mean, count), *marks)
                if count
                else _NOTHING
            )

        return self._block(f"{TITLES[name]}: difference (points)", caption, name, text)


def troubles(cell: Mapping[str, Any]) -> str:
    """What keeps runs of the cell out of its figures, or casts doubt on them."""
    counts = {name.replace("_", " "): cell[name] for name in PROBLEMS if cell[name]}
    if len(counts) == 1 and not cell["seeds"]:
        return next(iter(counts))
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def doubts(*cells: Mapping[str, Any]) -> str:
    """Why figures of these cells say nothing about a defence."""
    return ", ".join(name.replace("_", " ") for name in DOUBTS if any(c[name] for c in cells))


def _marked(*parts: str) -> str:
    return "; ".join(filter(None, parts))


def _figure(mean: str, spread: float, count: int) -> str:
    plus_minus = "" if math.isnan(spread) else f" ± {100 * spread:.2f}"
    return f"{mean.replace('-', '−')}{plus_minus} ({count})"


def _level(name: str, cell: Mapping[str, Any]) -> str:
    known = not math.isnan(cell[name])
    figure = _figure(f"{100 * cell[name]:.2f}", cell[f"{name}_std"], cell["seeds"]) * known
    return _marked(figure, troubles(cell)) or _NOTHING


def _worst(name: str, row: Mapping[str, Any], no_attack: str | None) -> str:
    attacked = [cell for column, cell in row.items() if column != no_attack]
    worst = attacked[0][f"worst_case_{name}"]
    if not math.isnan(worst):
        return _marked(f"{100 * worst:.2f}", doubts(*attacked))
    causes = (p for p in PROBLEMS if p not in DOUBTS and any(cell[p] for cell in attacked))
    return next(causes, _NOTHING)
