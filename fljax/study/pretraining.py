"""Pre-training that resumes, and that runs with the same clean start share."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import jax

from fljax import archive
from fljax.engine.simulation import Pretrained, Simulation
from fljax.models import Weights
from fljax.runtime import hosts
from fljax.storage import files
from fljax.storage.identity import digest, is_opaque, mark
from fljax.study import interruption
from fljax.study.progress import Progress
from fljax.study.save_timer import SaveTimer
from fljax.values import SettingError

# Pre-training depends on every other setting.
_AFTERWARDS = (
    *("attack", "attackers", "schedule", "aggregator", "defense", "server_optimizer", "server_lr"),
    *("threshold", "extra_thresholds", "eval_every", "algorithm", "attacker_choice"),
)


def file_for(identity: Mapping[str, str], folder: Path) -> Path | None:
    """Its name stands for all that the pre-trained model depends on. None if nothing can."""
    settings = {k: v for k, v in identity.items() if k.partition(" ")[0] not in _AFTERWARDS}
    if is_opaque(settings):
        return None
    return folder / f"pretrained-{digest(mark(settings))}.npz"


def pretrain(simulation: Simulation, file: Path | None, *, shown: bool) -> Weights:
    """The model before round 1. `file` keeps it, and its progress."""
    total, timer = simulation.experiment.pretrain_rounds, SaveTimer()
    latest = _restore(simulation, hosts.from_first(lambda: _read(file)))
    if latest and latest.round == total:
        return latest.weights
    saved = done = latest.round if latest else 0

    def save() -> None:
        nonlocal saved
        if file and done > saved:
            with timer.saving():
                files.replace(file.parent, {file.name: archive.flatten(latest)})
            saved = done

    with (
        Progress("Pre-training", total, done=done, shown=shown) as progress,
        interruption.deferred(
            (lambda: done > saved) if file else None, before=save
        ) as check_signals,
    ):
        for latest in simulation.pretraining(latest):  # noqa: B020
            for _ in range(done, latest.round):
                progress.advance()
            done = latest.round
            if timer.is_due or done == total:
                save()
            check_signals()
    assert latest is not None
    return latest.weights


def _read(file: Path | None) -> archive.Arrays:
    with contextlib.suppress(SettingError):  # A missing or damaged file only costs time.
        return archive.read(file) if file else {}
    return {}


def _restore(simulation: Simulation, arrays: archive.Arrays) -> Pretrained | None:
    with contextlib.suppress(SettingError):
        like = Pretrained(jax.ShapeDtypeStruct((), "int64"), simulation.plan.model.shapes)
        number, weights = archive.restore(like, arrays)
        return Pretrained(int(number), weights)
    return None
