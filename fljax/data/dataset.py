"""A checked classification data set in memory."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from fljax.values import SettingError, require

MAX_CLASSES = 10_000
MAX_BYTES = 16 * 2**30  # Of the inputs that a reader holds.
_BLOCK_VALUES = 2**16


class Samples(NamedTuple):
    """Inputs `[n, height, width, channels]` or `[n, features]`, and labels `[n]`."""

    inputs: Any
    labels: Any

    def take(self, rows: Any) -> "Samples":
        return Samples(self.inputs[rows], self.labels[rows])


class Scaling(NamedTuple):
    """The mean and the deviation of each channel or feature."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def of(cls, *arrays: Any) -> "Scaling":
        return cls(*(tuple(np.asarray(x, np.float32).tolist()) for x in arrays))

    def apply(self, inputs: jax.Array) -> jax.Array:
        mean, deviation = np.array(self, np.float32)
        return (inputs - mean) / deviation


def as_inputs(stored: Any) -> jax.Array:
    """What models and triggers see: float32, with stored bytes scaled to [0, 1]."""
    return stored.astype(jnp.float32) / 255 if stored.dtype == jnp.uint8 else stored


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test samples, with labels from 0. `source` is its spelling in flags."""

    train: Samples
    test: Samples
    source: str
    owners: np.ndarray | None = None  # The client of each training sample, from 0, if it is known.
    class_names: tuple[str, ...] = ()  # What the labels were, if they had to be numbered.
    notes: tuple[str, ...] = ()  # What looked wrong in the files, but may be meant.
    test_owners: np.ndarray | None = None  # As `owners`; −1 for a client that does not train.

    @classmethod
    def from_arrays(
        cls, arrays: Sequence[Any], source: str, clients: Any = None, names: tuple[str, ...] = ()
    ) -> Self:
        """Checks `(x_train, y_train, x_test, y_test)` and brings them to the stored types."""
        x_train, y_train, x_test, y_test = arrays
        train = checked_samples(x_train, y_train, "training")
        test = checked_samples(x_test, y_test, "test")
        require(
            train.inputs.shape[1:] == test.inputs.shape[1:],
            f"Training inputs have shape {train.inputs.shape[1:]} and test inputs "
            f"{test.inputs.shape[1:]}. They must be the same.",
        )
        require(np.ptp(train.labels), "All training labels are equal. Two classes are needed.")
        require(
            test.labels.max() <= train.labels.max(),
            f"The test label {test.labels.max()} is above the largest training label, "
            f"{train.labels.max()}. Check that both sets use the same classes.",
        )
        owners = None if clients is None else _owners(np.asarray(clients), len(train.labels))
        return cls(train, test, source, owners, names)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.inputs.shape[1:]

    @property
    def num_classes(self) -> int:
        return int(self.train.labels.max()) + 1

    @property
    def num_clients(self) -> int:
        """That the data itself has."""
        return 0 if self.owners is None else int(self.owners.max()) + 1

    @functools.cached_property
    def scaling(self) -> Scaling:
        """The training set's statistics. What never varies gets the deviation 1."""
        rows = self.train.inputs.reshape(-1, self.input_shape[-1])
        # From the first row, so that a large offset does not swamp the variance.
        origin, sums = rows[0].astype(float), np.zeros((2, rows.shape[1]))
        for block in np.array_split(rows, min(rows.size // _BLOCK_VALUES + 1, len(rows))):
            offsets, ones = block - origin, np.ones(len(block))
            sums += ones @ offsets, ones @ np.square(offsets)
        (shift, square), unit = sums / len(rows), 255 if rows.dtype == np.uint8 else 1
        deviation = np.sqrt(np.maximum(square - shift**2, 0)) / unit
        return Scaling.of((origin + shift) / unit, np.where(deviation > 0, deviation, 1))

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the content."""
        digest = hashlib.sha256()
        for array in (*self.train, *self.test, *([] if self.owners is None else [self.owners])):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.data)
        return digest.hexdigest()


def _owners(ids: np.ndarray, count: int) -> np.ndarray:
    require(
        ids.shape == (count,), f"There are {count} training samples, but {ids.shape} client ids."
    )
    require(not pd.isna(ids).any(), "A training sample has no client id.")
    ids = ids.astype(str) if ids.dtype == object else ids
    return np.unique(ids, return_inverse=True)[1].astype(np.int32)


def checked_samples(inputs: Any, labels: Any, split: str) -> Samples:
    """A user's arrays in the stored types. `split` names them in errors."""
    inputs = stored_inputs(inputs, f"The {split} inputs")
    labels = _labels(_array(labels, f"The {split} labels"), f"The {split} labels")
    require(
        len(inputs) == len(labels),
        f"The {split} set has {len(inputs)} inputs but {len(labels)} labels.",
    )
    return Samples(np.ascontiguousarray(inputs), labels)


def _array(values: Any, what: str) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise SettingError(f"{what} are not rectangular arrays: {error}") from None


def stored_inputs(values: Any, what: str) -> np.ndarray:
    """A user's inputs as bytes or float32, with the channels last. `what` names them in errors."""
    x = _array(values, what)
    require(x.dtype.kind in "buif", f"{what} must be numbers, not {x.dtype}.")
    require(
        x.ndim in (2, 3, 4) and x.size,
        f"{what} have shape {x.shape}. Give [n, features], [n, height, width] or "
        "[n, height, width, channels], with no empty axis.",
    )
    x = x[..., None] if x.ndim == 3 else x
    require(
        x.ndim == 2 or x.shape[3] <= 4,
        f"{what} have shape {x.shape}. Channels, at most 4, go last: use x.transpose(0, 2, 3, 1).",
    )
    low, high = x.min(), x.max()
    require(np.abs([low, high]).max() < 1e38, f"{what} hold NaN or infinite values.")
    if x.ndim == 2:
        return x.astype(np.float32, copy=False)
    # Whole numbers up to 1 are a black-and-white image, not the two darkest greys.
    as_bytes = x.dtype.kind != "f" and high > 1
    require(
        low >= 0 and high <= (255 if as_bytes else 1),
        f"{what} run from {low} to {high}. Images must be integers from 0 to 255 or floats from "
        "0 to 1. The setting normalize standardises them afterwards.",
    )
    return x.astype(np.uint8 if as_bytes else np.float32, copy=False)


def _labels(y: np.ndarray, what: str) -> np.ndarray:
    y = y[:, 0] if y.shape[1:] == (1,) else y
    require(y.ndim == 1 and y.size, f"{what} have shape {y.shape}. Give one class number a sample.")
    require(
        y.dtype.kind in "buif" and np.all((y >= 0) & (y < MAX_CLASSES)) and not np.any(y % 1),
        f"{what} must be whole numbers from 0 to {MAX_CLASSES - 1}.",
    )
    return y.astype(np.int32)
