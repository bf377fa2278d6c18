"""From what files hold to a data set: their splits, their labels and their clients."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fljax.data.dataset import Dataset
from fljax.values import require

HELD_OUT = 10  # Without a test split, every tenth sample of each class makes one.
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "test": {"test", "testing"},
    "validation": {"val", "valid", "validation"},
}


@dataclasses.dataclass(frozen=True)
class Part:
    """One split as it was read. Labels and clients may be numbers or text."""

    inputs: Any
    labels: Any
    clients: Any = None

    @classmethod
    def join(cls, parts: Sequence["Part"]) -> "Part":
        shapes = {part.inputs.shape[1:] for part in parts}
        require(len(shapes) == 1, f"The inputs have different shapes: {sorted(shapes)}.")
        inputs = [part.inputs for part in parts]
        if len({x.dtype for x in inputs}) > 1:  # Bytes and floats have different scales.
            inputs = [x / np.float32(255) if x.dtype == np.uint8 else x for x in inputs]
        clients = [part.clients for part in parts if part.clients is not None]
        return cls(
            np.concatenate(inputs),
            np.concatenate([part.labels for part in parts]),
            np.concatenate(clients) if clients else None,
        )


def split_named_in(names: Iterable[str]) -> str | None:
    """The split that the first of these folder or file names to name just one does."""
    for name in names:
        words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
        if len(named := [split for split, known in _SPLIT_WORDS.items() if words & known]) == 1:
            return named[0]
    return None


def by_split(
    files: Sequence[Path], names_of: Callable[[Path], Iterable[str]]
) -> tuple[list[Path], list[Path]]:
    """The training and the test files. Validation files serve as the second if there are none."""
    found: dict[str | None, list[Path]] = {}
    for file in files:
        found.setdefault(split_named_in(names_of(file)), []).append(file)
    if len(found) == 1:
        return list(files), []
    train, test = found.get("train"), found.get("test") or found.get("validation")
    examples = " and ".join(str(group[0]) for group in found.values())
    require(
        train and test,
        f"Cannot tell the training from the test data among {examples}. Put train or test in "
        "each name, or give just one of them.",
    )
    return train or [], test or []


def one_per_split(files: Sequence[Path], root: Path) -> list[Path]:
    """The training file, and then any test file, of a format that keeps a split in one file."""
    splits = list(filter(None, by_split(files, lambda file: file.relative_to(root).parts)))
    for split in splits:
        require(len(split) == 1, f"It holds {split[0].name} and {split[-1].name}. Give one.")
    return [file for (file,) in splits]


def assemble(train: Part, test: Part | None, source: str, *, renumber: bool = False) -> Dataset:
    """Checks the parts, and holds out a test split if there is none.

    Args:
        renumber: Whether whole numbers that do not start at 0 are numbered from 0, as text is.
    """
    parts = [train] if test is None else [train, test]
    labels, names = _numbered([np.asarray(part.labels) for part in parts], renumber)
    if test is not None:
        arrays = (train.inputs, labels[0], test.inputs, labels[1])
        dataset = Dataset.from_arrays(arrays, source, train.clients, names)
        if dataset.owners is None or test.clients is None:
            return dataset
        first_rows = np.unique(dataset.owners, return_index=True)[1]
        ids = pd.Index(np.asarray(train.clients)[first_rows])
        return dataclasses.replace(dataset, test_owners=ids.get_indexer(test.clients))
    whole = Dataset.from_arrays((train.inputs, labels[0]) * 2, source, train.clients, names)
    places = pd.Series(whole.train.labels).groupby(whole.train.labels).cumcount().to_numpy()
    held = places % HELD_OUT == HELD_OUT - 1
    require(
        held.any(),
        f"There is no test split, and no class has the {HELD_OUT} samples needed to hold one out.",
    )
    return dataclasses.replace(
        whole,
        train=whole.train.take(~held),
        test=whole.train.take(held),
        owners=None if whole.owners is None else whole.owners[~held],
        test_owners=None if whole.owners is None else whole.owners[held],
    )


def _numbered(labels: list[np.ndarray], renumber: bool) -> tuple[list[Any], tuple[str, ...]]:
    labels = [_from_one_hot(y) for y in labels]
    if any(y.ndim != 1 or not y.size for y in labels):
        return labels, ()  # `Dataset` says what is wrong with them.
    if all(y.dtype.kind in "buif" for y in labels):
        whole = all(np.isfinite(y).all() and not np.any(y % 1) for y in labels)
        if not (renumber and whole) or min(y.min() for y in labels) == 0:
            return labels, ()
        labels = [y.astype(np.int64) for y in labels]
    else:
        labels = [y.astype(str) for y in labels]
    classes = np.unique(labels[0])
    unknown = np.setdiff1d(labels[-1], classes)
    require(not unknown.size, f"The test labels {unknown[:5].tolist()} have no training sample.")
    return [np.searchsorted(classes, y) for y in labels], tuple(map(str, classes))


def _from_one_hot(y: np.ndarray) -> np.ndarray:
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    is_one_hot = y.ndim == 2 and y.dtype.kind in "buif" and y.size
    return y.argmax(1) if is_one_hot and ((y != 0).sum(1) == 1).all() and y.max() == 1 else y
