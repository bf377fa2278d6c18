"""The plots of a sweep. Colour never carries a difference alone: dashes and markers do too."""

import itertools
import math
import textwrap
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fljax.reports.pages import Tile, displayed
from fljax.reports.run_figures import VERMILION
from fljax.reports.table_layout import TITLES, Layout, doubts, troubles

# For the text width of a paper. A name may hold a dollar sign.
STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,
}
_WIDTH, _TALLEST = 6.9, 40  # Inches.
_COLORS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#000000",
)  # Okabe-Ito.
_DASHES, _MARKERS = ("-", "--", "-.", ":"), "os^DvPX*"
_PANELS_ACROSS = 4


def heat_maps(layout: Layout, titles: Mapping[str, str]) -> Figure:
    """A map for each of these columns of the table, one above the other."""
    rows, columns = list(layout.grid), layout.columns
    width = min(2.4 + 0.9 * len(columns), 2 * _WIDTH)
    figure = _figure(len(titles) * (0.75 + 0.28 * len(rows)), width)
    panels = figure.subplots(len(titles), squeeze=False)[:, 0]
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        values = layout.matrix(name)
        palette = "cividis" if name == "accuracy" else "cividis_r"  # Dark is bad.
        colors = matplotlib.colormaps[palette].with_extremes(bad="white")
        mesh = axes.pcolormesh(values, cmap=colors, vmin=0, vmax=100, edgecolors="white", lw=1)
        for (row, column), value in np.ndenumerate(values):
            trouble = troubles(layout.grid[rows[row]][columns[column]])
            text = (trouble or "–") if math.isnan(value) else f"{value:.1f}" + "*" * bool(trouble)
            ink = "white" if sum(colors(value / 100)[:3]) < 1.5 else "black"
            axes.text(column + 0.5, row + 0.5, _wrapped(text), ha="center", va="center", c=ink)
        axes.set_xticks(np.arange(len(columns)) + 0.5, [_wrapped(name) for name in columns])
        axes.set_yticks(np.arange(len(rows)) + 0.5, [_wrapped(name, 28) for name in rows])
        axes.set(title=f"{title} (%)", ylim=(len(rows), 0), frame_on=False)
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        figure.colorbar(mesh, ax=axes, aspect=2.5 * len(rows) + 2, ticks=[0, 50, 100])
    if any(
        cell["seeds"] and troubles(cell) for row in layout.grid.values() for cell in row.values()
    ):
        figure.supxlabel(
            "* Some of its runs are missing, collapsed or were not attacked: see the table.", size=7
        )
    return figure


def curves(layout: Layout, metrics: Mapping[tuple[str, str], pd.DataFrame]) -> Figure:
    """For each attack and rate, each row's mean by round, in a band from lowest to highest seed.

    Args:
        metrics: By (row, column), the rounds of all its finished runs.
    """
    measured = {(n, c) for (_, c), rows in metrics.items() for n in TITLES if rows[n].notna().any()}
    by_rate = [[(name, c) for c in layout.columns if (name, c) in measured] for name in TITLES]
    count = len(by_rate[0])
    across = math.ceil(count / math.ceil(count / _PANELS_ACROSS))
    if count == 1:  # Otherwise each rate starts a line.
        across, by_rate = len(measured), [by_rate[0] + by_rate[1]]
    lines = [
        rate[first : first + across] for rate in by_rate for first in range(0, len(rate), across)
    ]
    drawn = {row for row, _ in metrics}
    styles = {row: style for row, style in _styles(layout).items() if row in drawn}
    figure = _figure(2 * len(lines) + 0.2 * math.ceil(len(styles) / 4), min(_WIDTH, 1 + 3 * across))
    places = {panel: i * across + j for i, line in enumerate(lines) for j, panel in enumerate(line)}
    for (name, column), place in places.items():
        axes = figure.add_subplot(len(lines), across, place + 1)
        for row, style in styles.items():
            if (row, column) in metrics:
                by_round = metrics[row, column].dropna(subset=name).groupby("round")[name]
                mean, low, high = (100 * by_round.agg(how) for how in ("mean", "min", "max"))
                axes.plot(mean.index, mean, lw=1.2, marker="o" * (len(mean) == 1), **style)
                axes.fill_between(mean.index, low, high, color=style["color"], alpha=0.18, lw=0)
        title = _wrapped(f"Attack: {column}", 96 // across)
        axes.set(title=title, xlabel="Round", ylabel=f"{TITLES[name]} (%)")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        _as_percent(axes, whole=name != "accuracy")
    _legend(figure, {row: Line2D([], [], **style) for row, style in styles.items()})
    return figure


def trade_off(layout: Layout) -> Figure:
    """Each cell's accuracy against its attack success, with their standard deviations."""
    figure, styles = _figure(3, 5.5), _styles(layout)
    axes, markers = figure.subplots(), dict(zip(layout.columns, itertools.cycle(_MARKERS)))
    attacks = {}
    for row, cells in layout.grid.items():
        for column, cell in cells.items():
            x, y, dx, dy = (100 * cell[n + end] for end in ("", "_std") for n in reversed(TITLES))
            if not math.isnan(x):
                look: Any = {"marker": markers[column], "ms": 5, "ls": ""}
                axes.errorbar(x, y, dy, dx, color=styles[row]["color"], elinewidth=0.7, **look)
                label = f"{list(styles).index(row) + 1} {doubts(cell)}"
                axes.annotate(label, (x, y), (3, 3), textcoords="offset points")
                attacks[f"Attack: {column}"] = Line2D([], [], color="grey", **look)
    axes.set(xlabel="Attack success (%)", ylabel="Accuracy (%)", xlim=(-3, 103))
    _as_percent(axes, whole=False)
    rows = enumerate(styles.items(), start=1)
    handles = {
        f"{n}: {row}": Line2D([], [], color=style["color"], lw=4) for n, (row, style) in rows
    }
    handles |= attacks
    figure.legend(handles.values(), [_wrapped(n, 28) for n in handles], loc="outside right upper")
    return figure


def triggers(strips: Mapping[str, list[Tile]]) -> Figure:
    """A strip of triggers for each of these cells."""
    figure, across = _figure(1.15 * len(strips)), max(map(len, strips.values()))
    panels = figure.subfigures(len(strips), squeeze=False)[:, 0]
    for panel, (name, tiles) in zip(panels, strips.items(), strict=True):
        panel.suptitle(name, x=0.005, ha="left", size=8)
        for place, tile in enumerate(tiles, start=1):
            axes = panel.add_subplot(1, across, place)
            axes.imshow(displayed(tile.pixels), "gray", vmin=0, vmax=1, interpolation="none")
            ink = VERMILION if tile.is_target else "black"
            axes.set_xlabel(f"{tile.title}\n{tile.note}", size=6, color=ink)
            axes.set(xticks=[], yticks=[], frame_on=False)
    return figure


def _figure(height: float, width: float = _WIDTH) -> Figure:
    return Figure(figsize=(width, min(height, _TALLEST)), layout="constrained")


def _styles(layout: Layout) -> dict[str, dict[str, Any]]:
    looks = zip(layout.grid, itertools.cycle(_COLORS), itertools.cycle(_DASHES))
    return {row: {"color": color, "ls": dashes} for row, color, dashes in looks}


def _as_percent(axes: Axes, *, whole: bool) -> None:
    low, high = (-2, 102) if whole else axes.get_ylim()
    axes.set_ylim(max(low, -2), min(high, 102))
    axes.grid(axis="y", alpha=0.25)


def _legend(figure: Figure, handles: Mapping[str, Line2D]) -> None:
    names = [_wrapped(name, 24) for name in handles]
    figure.legend(handles.values(), names, loc="outside upper center", ncols=min(len(names), 5))


def _wrapped(text: str, width: int = 14) -> str:
    return textwrap.fill(text, width, max_lines=3, placeholder="…")
