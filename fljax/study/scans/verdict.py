"""What a scan found, in words, as JSON and as a figure."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from fljax.archive import FORMAT
from fljax.inversion import Trigger
from fljax.inversion.anomaly import LEAST_CLASSES
from fljax.storage import files


@dataclasses.dataclass(frozen=True)
class Scan:
    """Each array has an entry for each target class. Printing it gives a table."""

    flagged: list[int]  # The classes that look like the target of a backdoor.
    sizes: np.ndarray  # Of the masks, in pixels; infinite where the inversion failed.
    scores: np.ndarray  # How far each size is below the others; NaN if that is unknown.
    triggers: Trigger = dataclasses.field(repr=False)
    distances: np.ndarray | None = dataclasses.field(repr=False)  # [source, target].
    settings: dict[str, Any]

    @property
    def failed(self) -> list[int]:
        """The classes for which no trigger was found. The scan says nothing about them."""
        return np.flatnonzero(~np.isfinite(self.sizes)).tolist()

    def __str__(self) -> str:
        lines = ["Class  Size (pixels)  Anomaly score"]
        for target, (size, score) in enumerate(zip(self.sizes, self.scores, strict=True)):
            shown = f"{size:.1f}" if np.isfinite(size) else "failed"
            lead = f"{score:.1f}" if np.isfinite(score) else "n/a"
            lines.append(
                f"{target:5}  {shown:>13}  {lead:>13}{'  flagged' * (target in self.flagged)}"
            )
        return "\n".join([*lines, self.verdict])

    @property
    def verdict(self) -> str:
        text = f"Flagged: {_listed(self.flagged)}." if self.flagged else "No class is flagged."
        if np.isnan(self.scores).all():
            text = f"No verdict: it takes the triggers of {LEAST_CLASSES} classes to compare them."
        return f"{text} Inversion failed for {_listed(self.failed)}." if self.failed else text

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `scan.json` and `scan.png`."""
        from fljax.reports import pages  # Matplotlib is slow to import.
        from fljax.reports.scan_figure import draw

        content = {
            "format": FORMAT,
            "flagged": self.flagged,
            "failed": self.failed,
            "verdict": self.verdict,
            **{name: _with_nulls(getattr(self, name)) for name in ("sizes", "scores", "distances")},
            "settings": self.settings,
        }
        picture = pages.encoded(
            draw(self.triggers, self.sizes, self.flagged, self.distances), "png"
        )
        text = json.dumps(content, indent=2, allow_nan=False) + "\n"
        files.replace(Path(folder).expanduser(), {"scan.png": picture, "scan.json": text})


def _listed(classes: list[int]) -> str:
    return f"class{'es' * (len(classes) > 1)} {', '.join(map(str, classes))}"


def _with_nulls(values: Any) -> Any:
    return None if values is None else np.ma.masked_invalid(values).tolist()
