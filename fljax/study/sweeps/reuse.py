"""Which of a sweep's runs its folder holds already, and which a changed method has outdated."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any, NamedTuple, Self

from fljax.engine.kinds import KINDS
from fljax.storage import files
from fljax.storage import folder as names
from fljax.storage import identity as identities
from fljax.storage.identity import Identity
from fljax.storage.manifest import Entry, Manifest
from fljax.storage.tables import SUMMARY
from fljax.study.sweeps.planning import Job
from fljax.values import SettingError, require

SET_ASIDE = "set_aside"
_NAMED_BY = ("attack", "defense", "aggregator")
_METHODS = {*KINDS, "model", "engine"}


class _Stored(NamedTuple):
    summary: dict[str, Any]
    entries: list[Entry]  # Its places in the sweep as that was.

    @property
    def identity(self) -> Identity:
        return self.summary["experiment"]


@dataclasses.dataclass
class Moves:
    """What must move in a sweep's folder before it trains."""

    out: Path
    earlier: Manifest | None
    outdated: dict[str, tuple[Job, str]]  # By a run's name: the job that replaces it, and why.
    returning: set[str]  # Runs that were set aside, and are current again.

    @classmethod
    def plan(cls, manifest: Manifest, jobs: list[Job], out: Path) -> Self:
        """Names each job's folder, and refuses a sweep that would drop results that `out` holds."""
        require(not (out / SUMMARY).exists(), f"{out} holds a single run. Choose another --out.")
        earlier = Manifest.read(out) if (out / names.SWEEP).exists() else None
        moves, stored = cls(out, earlier, {}, set()), _stored_runs(out, earlier)
        current = moves._name(jobs, stored)
        by_seed: dict[int, list[Job]] = {}
        for job in jobs:
            by_seed.setdefault(job.entry.seed, []).append(job)
        dropped = []
        for name in sorted(stored.keys() - current):
            if replacement := moves._replacement(stored[name], by_seed, manifest):
                moves.outdated[name] = replacement
            elif not _is_broken_for_now(stored[name], manifest):
                dropped.append(name)
        if dropped:
            compared = (
                identities.differences(stored[dropped[0]].identity, j.identity) for j in jobs
            )
            changes = "; ".join(min(compared, key=len).values()) or "the rounds differ"
            raise SettingError(
                f"{out} holds a different sweep: this one leaves out {len(dropped)} of its runs. "
                f"For {out / 'runs' / dropped[0]}, {changes}. Choose another --out, or remove the "
                "runs that you no longer want."
            )
        for entry in manifest.runs:  # Else the sweep would forget whose runs those are.
            for name in stored.keys() - current - moves.outdated.keys() if entry.problem else ():
                if any(_is_at(entry, place) for place in stored[name].entries):
                    entry.shelved = name
        return moves

    def make(self) -> None:
        """Sets the outdated runs aside, and brings back those that are current again."""
        runs, aside = self.out / "runs", self.out / SET_ASIDE
        for name in self.outdated:
            candidates = (aside / f"{name}{f'-{n}' * (n > 1)}" for n in itertools.count(1))
            files.move(runs / name, next(path for path in candidates if not path.exists()))
        for name in self.returning:
            files.move(aside / name, runs / name)

    def describe(self) -> list[str]:
        """A line for each reason, with the cells that it concerns."""
        cells: dict[str, list[str]] = {}
        for job, reason in self.outdated.values():
            cells.setdefault(reason, []).append(", ".join(job.entry.labels.values()) or "all")
        return [
            f"Setting {len(own)} runs aside in {self.out / SET_ASIDE}, because {reason}. "
            f"Their cells: {'; '.join(dict.fromkeys(own))}."
            for reason, own in cells.items()
        ]

    def _name(self, jobs: list[Job], stored: dict[str, _Stored]) -> set[str]:
        """Returns the names of the stored runs that are still current."""
        by_length = len({job.entry.rounds for job in jobs}) > 1  # Else more rounds continue a run.

        def mark(identity: Identity, entries: list[Entry]) -> str:
            rounds = entries[0].rounds if by_length and entries else None
            cell = entries[0].labels if identities.is_opaque(identity) and entries else None
            return f"{identities.mark(identity)} {rounds} {cell}"

        known = {mark(run.identity, run.entries): name for name, run in stored.items()}
        current = set()
        for job in jobs:
            own, entry = mark(job.identity, [job.entry]), job.entry
            fresh = f"{identities.folder_name(job.identity, _NAMED_BY, own)}-seed{entry.seed}"
            entry.name = known.get(own, fresh)
            if identities.is_opaque(job.identity):
                continue
            if entry.name in stored:
                current.add(entry.name)
                summary, path = stored[entry.name].summary, entry.folder(self.out)
                names.require_same(path, summary["experiment"], job.identity)
                if str(entry.rounds) not in summary["earlier"]:
                    names.require_rounds(path, summary["rounds"], entry.rounds)
            elif not entry.folder(self.out).exists():
                aside = names.read_summary(self.out / SET_ASIDE / entry.name)
                self.returning |= (
                    {entry.name} if aside and aside["rounds"] <= entry.rounds else set()
                )
        return current

    def _replacement(
        self, run: _Stored, by_seed: dict[int, list[Job]], manifest: Manifest
    ) -> tuple[Job, str] | None:
        """The job in its cell, if that differs only by a method whose flag is as it was."""
        given = self.earlier.given if self.earlier else {}
        for place in run.entries:
            for job in (job for job in by_seed.get(place.seed, []) if _is_at(job.entry, place)):
                changes = identities.differences(run.identity, job.identity)
                flags = [field for field in changes if field not in job.point.own_fields]
                kept = all(
                    given.get(field) in (None, manifest.given.get(field))
                    and identities.name_in(run.identity, field)
                    == identities.name_in(job.identity, field)
                    for field in flags
                )
                if changes and changes.keys() <= _METHODS and kept:
                    return job, "; ".join(changes.values())
        return None


def _is_at(entry: Entry, place: Entry) -> bool:
    """Whether it is in that cell of the earlier sweep, which may have had fewer axes."""
    return entry.seed == place.seed and place.labels.items() <= entry.labels.items()


def _is_broken_for_now(run: _Stored, manifest: Manifest) -> bool:
    """A plug-in that fails in the middle of an edit must not hold up the rest of the sweep."""
    broken = [entry for entry in manifest.runs if entry.problem]
    return any(_is_at(entry, place) for entry in broken for place in run.entries)


def _stored_runs(out: Path, earlier: Manifest | None) -> dict[str, _Stored]:
    places: dict[str, list[Entry]] = {}
    for entry in earlier.runs if earlier else []:
        places.setdefault(entry.name or entry.shelved, []).append(entry)
    summaries = {path: names.read_summary(path) for path in sorted(out.glob("runs/*/"))}
    return {
        path.name: _Stored(summary, places.get(path.name, []))
        for path, summary in summaries.items()
        if summary and names.holds_results(path, summary)
    }
