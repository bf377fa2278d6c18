"""The `report.html` of a sweep, and its figures as PDF."""

from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from fljax import archive
from fljax.reports import pages, sweep_figures
from fljax.reports.table_layout import TITLES, Layout
from fljax.storage import folder as names
from fljax.storage import tables

_MOST_ROWS, _MOST_COLUMNS = 40, 16  # Beyond these, plots are neither quick nor legible.
_MOST_STRIPS, _TILES_A_STRIP = 12, 10
_ACCEPTANCE = {
    "attacker_weight": "The attackers' share of all weight",
    "attackers_rejected": "Attackers' updates that were rejected",
    "honest_rejected": "Honest updates that were rejected",
}


def render(layout: Layout, runs: pd.DataFrame, folder: Path) -> tuple[str, dict[str, bytes]]:
    """Returns the HTML, and the content of each PDF by its name."""
    finished = runs[runs["status"] == "finished"]
    too_large = len(layout.grid) > _MOST_ROWS or len(layout.columns) > _MOST_COLUMNS
    with matplotlib.rc_context(sweep_figures.STYLE):
        drawn = {} if too_large or finished.empty else _draw(layout, finished, folder)
        images = {name: pages.svg(figure) for name, figure in drawn.items()}
        pdfs = {f"{name}.pdf": pages.encoded(figure, "pdf") for name, figure in drawn.items()}
    html = pages.fill(
        "sweep.html",
        counts=runs["status"].value_counts().to_dict(),
        blocks=layout.blocks(),
        notes=layout.notes(),
        images=images,
        widths={name: round(130 * figure.get_figwidth()) for name, figure in drawn.items()},
        limit=too_large and f"{_MOST_ROWS} rows and {_MOST_COLUMNS} attacks",
        settings=layout.manifest.settings,
    )
    return html, pdfs


def _draw(layout: Layout, finished: pd.DataFrame, folder: Path) -> dict[str, Figure]:
    folders: dict[tuple[str, str], list[Path]] = {}
    for run in finished.to_dict("records"):
        place = (layout.row_of(run), layout.column_of(run))
        folders.setdefault(place, []).append(folder / run["folder"])
    lengths = {entry.folder(folder): entry.rounds for entry in layout.manifest.runs}
    rounds = {k: pd.concat(_rounds(run, lengths[run]) for run in v) for k, v in folders.items()}
    drawn = {
        "table": sweep_figures.heat_maps(layout, {name: TITLES[name] for name in layout.rates}),
        "curves": sweep_figures.curves(layout, rounds),
    }
    if "attack_success" in layout.rates:
        drawn["trade_off"] = sweep_figures.trade_off(layout)
    if strips := _strips(folders):
        drawn["triggers"] = sweep_figures.triggers(strips)
    shares = {name: title for name, title in _ACCEPTANCE.items() if layout.cells[name].max() > 0}
    return drawn | ({"accepted": sweep_figures.heat_maps(layout, shares)} if shares else {})


def _rounds(run: Path, count: int) -> pd.DataFrame:
    """The first rows of a run that may have gone on since."""
    summary = names.read_summary(run) or {}
    text = tables.read(run, summary, mend=summary["status"] in names.ENDED)[tables.METRICS]
    return tables.parse(text, run / tables.METRICS, usecols=["round", *TITLES], nrows=count)


def _strips(folders: dict[tuple[str, str], list[Path]]) -> dict[str, list[pages.Tile]]:
    """For the first seed of each cell that inverts: the true trigger, and the smallest found."""
    strips: dict[str, list[pages.Tile]] = {}
    for (row, column), (first, *_) in folders.items():
        pictures = archive.read(file) if (file := first / names.TRIGGERS).exists() else {}
        planted, inverted = pages.tiles(pictures)
        if inverted and len(strips) < _MOST_STRIPS:
            smallest = sorted(pictures["sizes"].argsort()[:_TILES_A_STRIP])
            tiles = [planted, *(inverted[index] for index in smallest)]
            strips[f"{row} against {column}"] = [tile for tile in tiles if tile]
    return strips
