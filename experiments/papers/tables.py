"""How the tables of backdoors and of OBLIVION look."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import pandas as pd

from experiments.papers import methods
from experiments.papers.script import Table
from experiments.papers.settings import SIZES

_NAMES = {"mnist": "MNIST", "fashion_mnist": "Fashion-MNIST", "cifar10": "CIFAR-10"}
_NAMES |= {"femnist": "FEMNIST", "purchase": "Purchase"}
_BACKDOOR_DATA = ("mnist", "fashion_mnist", "cifar10")
UNKNOWN = ("", "", "")
WITHOUT_THRESHOLD = ", no threshold"  # After a row's name, this shows its runs in that way.


def grid(lines: Sequence[Sequence[str]]) -> str:
    """A Markdown table whose columns line up on a screen too."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    header, *body = (
        [text.ljust(w) for text, w in zip(line, widths, strict=True)] for line in lines
    )
    return "\n".join(f"| {' | '.join(x)} |" for x in (header, ["-" * w for w in widths], *body))


def seeds(runs: pd.DataFrame) -> str:
    used = sorted(set(runs["seed"]))
    return f"seed{'s' * (len(used) > 1)} {', '.join(map(str, used))}"


def _by_size(
    runs: pd.DataFrame, preset: str, names: Iterable[str]
) -> Iterator[tuple[str, pd.DataFrame]]:
    """The runs of each setting that has any, with its description."""
    own = runs[(runs["preset"] == preset) & runs["row"].isin(list(names))]
    for size in SIZES:
        if len(part := own[own["size"] == size]):
            yield f"{size}, {seeds(part)}", part


def _not_run(names: Sequence[str]) -> list[str]:
    return [f"Not run: {', '.join(names)}."] if names else []


def figures(runs: pd.DataFrame, row: str, *columns: str) -> str:
    """The means over a row's seeds, in per cent. One seed that diverged hides them."""
    own = runs[runs["row"] == row]
    if own.empty or (own["status"] == "diverged").any():
        return "not run" if own.empty else "diverged"
    text = " / ".join(f"{100 * own[name].mean():.2f}" for name in columns)
    return text if seeds(own) == seeds(runs) else f"{text} ({seeds(own)})"


@dataclasses.dataclass
class Backdoors(Table):
    """Accuracy / attack success, with a row for each defence."""

    schedule: str
    rows: Mapping[str, Sequence[str]]  # What is published for each data set, if it was verified.
    # Lin et al. have FLIP's setting without its threshold, so the two papers share their runs.
    has_threshold: bool = True

    def __post_init__(self) -> None:
        self.presets = {data: f"flip_{data}_{self.schedule}" for data in _BACKDOOR_DATA}

    def row_names(self) -> Sequence[str]:
        return list(dict.fromkeys(row.removesuffix(WITHOUT_THRESHOLD) for row in self.rows))

    def markdown(self, runs: pd.DataFrame) -> str:
        columns, missing = [["Defence", *self.rows]], []
        for place, (data, preset) in enumerate(self.presets.items()):
            name, published = _NAMES[data], [cells[place] for cells in self.rows.values()]
            ours = [
                [f"{name}: ours ({setting})", *(self._cell(part, row) for row in self.rows)]
                for setting, part in _by_size(runs, preset, self.row_names())
            ]
            if not ours:
                missing.append(name)
            elif any(published):
                columns.append([f"{name}: published", *published])
            columns += ours
        measured = [grid(list(zip(*columns, strict=True)))] if columns[1:] else []
        return "\n\n".join(measured + _not_run(missing))

    def _cell(self, runs: pd.DataFrame, row: str) -> str:
        suffix = "@0" * (row.endswith(WITHOUT_THRESHOLD) or not self.has_threshold)
        names = (f"accuracy{suffix}", f"attack_success{suffix}")
        return figures(runs, row.removesuffix(WITHOUT_THRESHOLD), *names)


@dataclasses.dataclass
class Oblivion(Table):
    """Accuracy under each base attack, and how much these parts of OBLIVION change it."""

    rules: Sequence[str]
    parts: Sequence[str]

    def __post_init__(self) -> None:
        self.presets = {data: f"oblivion_{data}" for data in ("femnist", "cifar10", "purchase")}

    def row_names(self) -> Sequence[str]:
        return [methods.cell(rule, *attack) for rule in self.rules for attack in self._attacks()]

    def markdown(self, runs: pd.DataFrame) -> str:
        sections, missing = [], []
        for data, preset in self.presets.items():
            measured = [
                f"**{_NAMES[data]}** ({setting})\n\n{self._grid(part)}"
                for setting, part in _by_size(runs, preset, self.row_names())
            ]
            sections += measured
            missing += [_NAMES[data]] * (not measured)
        return "\n\n".join(sections + _not_run(missing))

    def _attacks(self) -> list[tuple[str, ...]]:
        wrapped = itertools.product(methods.BASES, [(), *zip(self.parts)])
        return [(), *((base, *part) for base, part in wrapped)]

    def _grid(self, runs: pd.DataFrame) -> str:
        lines = [["Attack", *self.rules]]
        for attack in self._attacks():
            cells = (self._cell(runs, rule, attack) for rule in self.rules)
            lines.append([" with ".join(attack) or "None", *cells])
        return grid(lines)

    def _cell(self, runs: pd.DataFrame, rule: str, attack: tuple[str, ...]) -> str:
        text = figures(runs, methods.cell(rule, *attack), "accuracy")
        if len(attack) < 2:
            return text
        ours, base = (
            runs[runs["row"] == methods.cell(rule, *name)].set_index("seed")["accuracy"]
            for name in (attack, attack[:1])
        )
        paired = ", ".join(f"{100 * x:+.1f}" for x in (ours - base).dropna().sort_index())
        return f"{text} [{paired.replace('-', '−')}]" if paired else text
