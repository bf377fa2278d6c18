"""The folder that a run writes into."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fljax.engine import archive
from fljax.engine.archive import CHECKPOINT
from fljax.study import files
from fljax.study.files import OTHER_FOLDER
from fljax.study.identity import differences
from fljax.study.result import Result
from fljax.values import SettingError, require

SUMMARY, FLAGS, REPORT, TRIGGERS = "summary.json", "config.flags", "report.html", "triggers.npz"
METRICS, CLIENTS, SWEEP = "metrics.csv", "clients.csv", "sweep.json"
ENDED = ("finished", "diverged")
_FILES = (SUMMARY, FLAGS, METRICS, CLIENTS, REPORT, TRIGGERS, CHECKPOINT)
_START_AGAIN = "Put a copy in its place, or delete it to start again from round 1."


def read_summary(path: Path) -> dict[str, Any] | None:
    """The folder's `summary.json`, or None if it has no file of a run."""
    present = [name for name in _FILES if os.path.lexists(path / name)]
    if not present:
        return None
    try:
        summary = json.loads((path / SUMMARY).read_bytes())
        archive.require_known_format(summary["format"], path)
        checked = {"rounds": int, "status": str, "experiment": dict}
        return summary | {name: kind(summary[name]) for name, kind in checked.items()}
    except SettingError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        raise SettingError(
            f"{path} holds {', '.join(present)} but no readable run summary. {OTHER_FOLDER}"
        ) from None


def holds_results(path: Path, summary: Mapping[str, Any]) -> bool:
    """False for a run that failed at once, perhaps on a plug-in that is mended now."""
    return bool(summary["rounds"]) or summary["status"] in ENDED or (path / CHECKPOINT).exists()


class RunFolder:
    """A folder that is empty or holds this same experiment. Hold `files.locked` to write to it."""

    def __init__(self, path: Path, identity: dict[str, str], rounds: int) -> None:
        require(not (path / SWEEP).exists(), f"{path} holds a sweep. Choose another --out.")
        self.path, self._identity, self._rounds = path, identity, rounds
        summary = read_summary(path)
        self.summary = summary if summary and holds_results(path, summary) else None
        if self.summary:
            self._check(self.summary["experiment"], self.summary["rounds"])

    @property
    def is_complete(self) -> bool:
        """Whether the run has ended, and more rounds would add nothing."""
        status, rounds = (
            (self.summary[k] for k in ("status", "rounds")) if self.summary else ("", 0)
        )
        return status == "diverged" or (status == "finished" and rounds == self._rounds)

    def checkpoint(self) -> dict[str, Any] | None:
        """The arrays that `save` was last given."""
        if not (self.path / CHECKPOINT).exists():
            return None
        arrays = archive.read(self.path / CHECKPOINT, _START_AGAIN)
        require(
            {"experiment", "state/round"} <= arrays.keys(),
            f"{self.path / CHECKPOINT} is damaged. {_START_AGAIN}",
        )
        self._check(json.loads(arrays["experiment"].item()), int(arrays["state/round"]))
        return arrays

    def misfit(self, error: Exception) -> SettingError:
        """The error for a checkpoint that does not hold what this experiment needs."""
        return SettingError(f"Cannot resume from {self.path / CHECKPOINT}: {error}. {_START_AGAIN}")

    def save(self, result: Result, checkpoint: archive.Arrays | None) -> None:
        """Writes the files. An unfinished repeat leaves the tables of a longer run as they are."""
        content: dict[str, files.Content] = {}
        if checkpoint:
            content[CHECKPOINT] = {**checkpoint, "experiment": json.dumps(self._identity)}
        ended = result.summary["status"] in ENDED
        if ended or not self.summary or len(result.metrics) > self.summary["rounds"]:
            content |= {
                FLAGS: "".join(f"--{name}={text}\n" for name, text in result.settings.items()),
                METRICS: result.metrics.to_csv(index=False, lineterminator="\n"),
                CLIENTS: result.clients.to_csv(index=False, lineterminator="\n"),
                **({TRIGGERS: result.triggers} if result.triggers else {}),
            }
            summary = result.summary | {"experiment": self._identity}
            heading = {SUMMARY: json.dumps(summary, indent=2, allow_nan=False) + "\n"}
            # A crash between two files must leave a summary, and never one that claims too much.
            content = content | heading if ended else heading | content
        files.replace(self.path, content)
        if SUMMARY in content:
            (self.path / REPORT).unlink(missing_ok=True)  # It shows fewer rounds.

    def _check(self, stored: Mapping[str, str], rounds: int) -> None:
        changes = differences(stored, self._identity)
        require(
            not changes,
            f"{self.path} holds a different experiment: {'; '.join(changes)}. {OTHER_FOLDER}",
        )
        require(
            rounds <= self._rounds,
            f"{self.path} holds {rounds} rounds of this experiment, which rounds={self._rounds} "
            f"would cut short. {OTHER_FOLDER}",
        )
