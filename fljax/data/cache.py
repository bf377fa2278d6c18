"""Keeps the data sets that were slow to read."""

import contextlib
import hashlib
import os
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

from fljax.data.dataset import Dataset, Samples

_VERSION = 2  # Raise it when a reader's result changes.
_WORTH_KEEPING = 0.5  # Seconds of reading.


def folder() -> Path:
    return Path(os.environ.get("FLJAX_CACHE") or platformdirs.user_cache_dir("fljax")).expanduser()


def cached(name: str, state: str, read: Callable[[], Dataset], *, always: bool = False) -> Dataset:
    """Returns what `read` gave for this name, if the files' `state` was the same then."""
    file = folder() / f"{_hash(name)}.npz"
    stamp = _hash(f"{_VERSION} {state}")
    # A missing or damaged entry only costs the time to read again.
    with (
        contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
        file.open("rb") as stream,
        np.load(stream) as kept,
    ):
        if kept["stamp"] == stamp:
            return Dataset(
                train=Samples(kept["x_train"], kept["y_train"]),
                test=Samples(kept["x_test"], kept["y_test"]),
                source=str(kept["source"]),
                owners=kept.get("owners"),
                test_owners=kept.get("test_owners"),
                class_names=tuple(kept["class_names"].tolist()),
                notes=tuple(kept["notes"].tolist()),
            )
    started = time.perf_counter()
    dataset = read()
    if always or time.perf_counter() - started >= _WORTH_KEEPING:
        with contextlib.suppress(OSError):  # So does a cache that cannot be written.
            _keep(dataset, file, stamp)
    return dataset


def _hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _keep(dataset: Dataset, file: Path, stamp: str) -> None:
    names = ("x_train", "y_train", "x_test", "y_test")
    arrays = dict(zip(names, (*dataset.train, *dataset.test), strict=True))
    arrays |= {name: getattr(dataset, name) for name in ("source", "class_names", "notes")}
    arrays |= {k: v for k in ("owners", "test_owners") if (v := getattr(dataset, k)) is not None}
    file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.TemporaryDirectory(dir=file.parent) as draft:
        np.savez(Path(draft, file.name), stamp=stamp, **arrays)
        Path(draft, file.name).replace(file)
