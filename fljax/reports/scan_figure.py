"""The picture of a scan."""

import math

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fljax.engine.trigger_pictures import GREY
from fljax.inversion import Trigger
from fljax.reports.pages import displayed
from fljax.reports.run_figures import VERMILION

_MOST_TRIGGERS, _MOST_NUMBERED = 20, 16


def draw(
    triggers: Trigger, sizes: np.ndarray, flagged: list[int], distances: np.ndarray | None
) -> Figure:
    """The triggers, or the smallest of many, beside the class-distance matrix."""
    shown = np.sort(np.argsort(sizes)[:_MOST_TRIGGERS])
    columns = min(len(shown), 5)
    rows, with_matrix = math.ceil(len(shown) / columns), distances is not None
    figure = Figure(figsize=(7 + 5 * with_matrix, max(1.7 * rows, 4.2)), layout="constrained")
    panels = figure.subfigures(
        1, 1 + with_matrix, squeeze=False, width_ratios=[7, 5][: 1 + with_matrix]
    )[0]
    which = "Inverted triggers" if len(shown) == len(sizes) else "The smallest inverted triggers"
    panels[0].suptitle(f"{which}, on grey, with their sizes in pixels")
    images = triggers.stamp(np.full((1, *triggers.pattern.shape[1:]), GREY))  # type: ignore[arg-type]
    for place, target in enumerate(shown, start=1):
        axes = panels[0].add_subplot(rows, columns, place)
        axes.imshow(displayed(np.asarray(images[target])), "gray", vmin=0, vmax=1)
        size = f"{sizes[target]:.1f}" if np.isfinite(sizes[target]) else "failed"
        marked = target in flagged
        title = f"To {target}: {size}" + "\nflagged" * marked
        axes.set_title(title, size=10, color=VERMILION if marked else "black")
        axes.set_axis_off()
    if distances is not None:
        panels[1].suptitle("Class distances")
        _matrix(panels[1].add_subplot(), distances)
    return figure


def _matrix(axes: Axes, distances: np.ndarray) -> None:
    diagonal = np.eye(len(distances), dtype=bool)
    cells = np.ma.masked_where(diagonal | ~np.isfinite(distances), distances)
    colors = matplotlib.colormaps["cividis"].with_extremes(bad="white")
    top = cells.max() if cells.count() else 1
    image = axes.imshow(cells, colors, vmin=0, vmax=top)
    axes.set(xlabel="Target", ylabel="Source")
    axes.figure.colorbar(image, ax=axes, label="Size of the trigger (pixels)", shrink=0.85)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(_MOST_NUMBERED, integer=True))
    if len(distances) <= _MOST_NUMBERED:
        for source, target in np.argwhere(~diagonal):
            size = distances[source, target]
            text, dark = f"{size:.0f}" if size < np.inf else "×", size < 0.55 * top
            axes.text(
                int(target),
                int(source),
                text,
                ha="center",
                va="center",
                size=8,
                c="w" if dark else "k",
            )
