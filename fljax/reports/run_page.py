"""The `report.html` of one run."""

import numpy as np

from fljax.reports import pages, run_figures
from fljax.reports.wording import verdict
from fljax.storage.result import Result

_MOST_CLASSES = 200


def render(result: Result) -> str:
    """The report's HTML."""
    settings, (planted, inverted) = result.settings, pages.tiles(result.triggers)
    evaluated = result.metrics["accuracy"].notna().any()
    finite = np.isfinite(result.clients["norm"].astype(float)).any()
    return pages.fill(
        "run.html",
        names={
            kind: settings[kind].partition("(")[0] for kind in ("attack", "defense", "aggregator")
        },
        summary=result.summary,
        verdict=verdict(result.summary),
        settings=settings,
        classes=result.classes[:_MOST_CLASSES].to_dict("records"),
        curves=pages.svg(run_figures.curves(result.metrics)) if evaluated else None,
        updates=pages.svg(run_figures.updates(result.clients)) if finite else None,
        weights=pages.svg(run_figures.weights(result.clients)) if len(result.clients) else None,
        planted=planted,
        inverted=inverted,
    )
