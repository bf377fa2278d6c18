"""Writes the tables, the figures and the page of a sweep from its folder."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from fljax.reports import markup, table
from fljax.reports.table_layout import Layout
from fljax.reports.wording import verdict
from fljax.storage import files, tables
from fljax.storage import folder as names
from fljax.storage.loading import load
from fljax.storage.manifest import Manifest

_LOCK = ".report.lock"  # A sweep and `fljax report` may write at once.
_FIGURES = tuple(
    f"figures/{n}.pdf" for n in ("table", "curves", "trade_off", "triggers", "accepted")
)
REPORTS = ("runs.csv", "table.csv", "table.md", "table.tex", names.REPORT, *_FIGURES)


def report(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Rebuilds the tables and the report of a sweep, even while it runs, and returns its table.

    For the folder of one run, it rebuilds that run's report and returns its metrics.
    """
    path = Path(folder).expanduser()
    if not (summary := _summary(path)):
        return write_reports(path)
    from fljax.reports.run_page import render  # Matplotlib is slow to import.

    tables.read(path, summary, mend=summary["status"] in names.ENDED)
    result = load(path)
    with files.locked(path, _LOCK, wait=True):
        files.replace(path, {names.REPORT: render(result)})
    return result.metrics


def write_reports(folder: Path) -> pd.DataFrame:
    """Returns the content of `table.csv`."""
    from fljax.reports import sweep_page  # Matplotlib is slow to import.

    manifest = Manifest.read(folder)
    with files.locked(folder, _LOCK, wait=True):
        runs = table.runs(manifest, folder)
        layout = Layout(manifest, table.cells(manifest, runs))
        blocks = layout.blocks()
        texts = {
            "runs.csv": markup.csv(runs),
            "table.csv": markup.csv(layout.cells),
            "table.md": markup.markdown(blocks, layout.notes()),
            "table.tex": markup.latex(blocks),
        }
        files.replace(folder, texts)  # They are safe even if drawing fails.
        html, pdfs = sweep_page.render(layout, runs, folder)
        drawn = {f"figures/{name}": content for name, content in pdfs.items()}
        files.replace(folder, {**drawn, names.REPORT: html}, remove=set(_FIGURES) - drawn.keys())
    return layout.cells


def describe(folder: str | os.PathLike[str]) -> str:
    """For the screen: a sweep's tables or a run's outcome, and where its report is."""
    path = Path(folder).expanduser()
    if summary := _summary(path):
        return f"{verdict(summary)}\nReport: {path / names.REPORT}"
    manifest = Manifest.read(path)
    layout = Layout(manifest, table.cells(manifest, table.runs(manifest, path)))
    return f"{markup.plain(layout.blocks(), layout.notes())}\n\nReport: {path / names.REPORT}"


def _summary(path: Path) -> dict[str, Any] | None:
    """That of a single run, or None for a sweep."""
    return None if (path / names.SWEEP).exists() else names.read_summary(path)


def list_runs(runs: pd.DataFrame) -> str:
    """For the screen: what a dry run returned."""
    counts = ", ".join(
        f"{count} {status}" for status, count in runs["status"].value_counts().items()
    )
    return f"{markup.aligned([list(runs), *runs.astype(str).to_numpy().tolist()])}\n\n{counts}."
