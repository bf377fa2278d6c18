"""Progress on standard error: a live bar on a terminal, and plain lines elsewhere."""

import math
import sys
import time
from typing import Self

from tqdm import tqdm

from fljax.engine.metrics import Metrics
from fljax.reports.wording import percent

_BAR = "{desc} |{bar}| {n_fmt}/{total_fmt}{postfix}"
_SECONDS_BETWEEN_LINES = 2


class Progress:
    """Shows one phase of a run. Time left is estimated without the first, compiling round."""

    def __init__(self, label: str, total: int, *, done: int = 0, shown: bool) -> None:
        self._label, self._total, self._done, self._skipped = label, total, done, done
        self._scores, self._first_done_at, self._printed_at = "", 0.0, -math.inf
        live = shown and total > done and sys.stderr.isatty()
        self._plain = shown and not live
        self._bar = tqdm(
            desc=label,
            total=total,
            initial=done,
            bar_format=_BAR,
            disable=not live,
            postfix="compiling",
            dynamic_ncols=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, metrics: Metrics | None = None) -> None:
        """Counts a round, and keeps showing the latest scores that were measured."""
        self._done, now = self._done + 1, time.monotonic()
        scores = [
            f"{name.replace('_', ' ')} {percent(metrics[name])}"
            for name in ("accuracy", "attack_success")
            if metrics and not math.isnan(metrics[name])
        ]
        self._scores = ", ".join(scores) or self._scores
        self._first_done_at = self._first_done_at or now
        status = [part for part in (self._scores, self._left(now)) if part]
        self._bar.set_postfix_str(", ".join(status), refresh=False)
        self._bar.update()
        due = now - self._printed_at >= _SECONDS_BETWEEN_LINES or self._done == self._total
        if self._plain and due:
            self._printed_at = now
            line = ", ".join([f"{self._label} {self._done}/{self._total}", *status])
            print(line, file=sys.stderr, flush=True)

    def _left(self, now: float) -> str:
        if not self._skipped + 1 < self._done < self._total:
            return ""
        pace = (now - self._first_done_at) / (self._done - self._skipped - 1)
        return f"{tqdm.format_interval(pace * (self._total - self._done))} left"
