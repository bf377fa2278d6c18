"""The folder that a run writes into."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from fljax.study.result import Result
from fljax.values import SettingError, require

_SUMMARY = "summary.json"
_FILES = (_SUMMARY, "config.flags", "metrics.csv", "clients.csv", "report.html")
# What a run did that was made before a setting existed.
_BEFORE_THEY_EXISTED = {"label": "", "proximal": "0.0"}
_REMEDY = "Choose another --out, or remove that folder."


class RunFolder:
    """A folder that is empty or holds this same experiment. Use `RunFolder.open`."""

    def __init__(self, path: Path, identity: dict[str, str], settings: Mapping[str, Any]) -> None:
        self.path, self._identity, self._settings = path, identity, settings
        self._stored_rounds = self._check_content()

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, path: Path, identity: dict[str, str], settings: Mapping[str, Any]
    ) -> Iterator["RunFolder"]:
        """Holds the folder against other processes until the block ends."""
        with contextlib.ExitStack() as stack:
            try:
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(path / ".lock", blocking=False))
            except filelock.Timeout:
                raise SettingError(
                    f"Another run is writing to {path}. Choose another --out."
                ) from None
            except OSError as error:
                raise SettingError(
                    f"Cannot write to the folder {path}: {error.strerror}."
                ) from None
            yield cls(path, identity, settings)

    def save(self, result: Result, report: str | None = None) -> None:
        """Writes the files, unless that would replace an earlier run by an unfinished repeat."""
        unfinished = result.summary["status"] not in ("finished", "diverged")
        if unfinished and self._stored_rounds and len(result.metrics) <= self._stored_rounds:
            return
        summary = result.summary | {"experiment": self._identity}
        texts = (
            json.dumps(summary, indent=2, allow_nan=False) + "\n",
            "".join(f"--{name}={_flag(value)}\n" for name, value in self._settings.items()),
            result.metrics.to_csv(index=False, lineterminator="\n"),
            result.clients.to_csv(index=False, lineterminator="\n"),
            report,
        )
        files = {self.path / name: text for name, text in zip(_FILES, texts, strict=True) if text}
        # All are written before any is replaced, so that a full disk leaves the old set whole.
        try:
            for file, text in files.items():
                _draft(file).write_text(text, encoding="utf-8")
            (self.path / "report.html").unlink(missing_ok=True)  # It shows fewer rounds.
            for file in files:
                _draft(file).replace(file)
        except OSError as error:
            raise SettingError(f"Cannot write to {self.path}: {error.strerror}.") from None

    def _check_content(self) -> int:
        """Returns the number of rounds of this experiment that the folder holds."""
        present = [name for name in _FILES if os.path.lexists(self.path / name)]
        if not present:
            return 0
        try:
            summary = json.loads((self.path / _SUMMARY).read_bytes())
            stored, rounds = (
                _BEFORE_THEY_EXISTED | dict(summary["experiment"]),
                int(summary["rounds"]),
            )
            if not rounds and summary["status"] != "diverged":
                return 0  # A run that failed at once, perhaps on a plug-in that is mended now.
        except (OSError, ValueError, KeyError, TypeError):
            raise SettingError(
                f"{self.path} holds {', '.join(present)} but no readable run summary. {_REMEDY}"
            ) from None
        differences = [
            f"{name} is {stored.get(name)} there and {value} here"
            for name, value in self._identity.items()
            if stored.get(name) != value
        ]
        require(
            not differences,
            f"{self.path} holds a different experiment: {'; '.join(differences)}. {_REMEDY}",
        )
        require(
            rounds <= self._settings["rounds"],
            f"{self.path} holds {rounds} rounds of this experiment, which rounds="
            f"{self._settings['rounds']} would cut short. {_REMEDY}",
        )
        return rounds


def _draft(file: Path) -> Path:
    return file.with_name(f".{file.name}.draft")


def _flag(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
