"""Turns the `data` setting into a data set."""

import importlib.resources
import os
from pathlib import Path
from typing import Any

import numpy as np

from fljax import spelling
from fljax.data import idx
from fljax.data.dataset import Dataset
from fljax.values import SettingError, require

EMBEDDED = {"mnist_5k": "5,000 MNIST digits inside the package: 4,000 to train, 1,000 to test."}


def load(source: Any) -> Dataset:
    """Loads an embedded set, a folder of IDX files, or `(x_train, y_train, x_test, y_test)`.

    Example:
        >>> load("mnist_5k").train.inputs.shape
        (4000, 28, 28, 1)
    """
    if isinstance(source, Dataset):
        return source
    if isinstance(source, str):
        spelling.refuse_placeholder(source, "data")
        for name in EMBEDDED:
            if spelling.normalize(source) == spelling.normalize(name):
                return _embedded(name)
    if isinstance(source, str | os.PathLike):
        return _folder(source)
    require(
        isinstance(source, tuple | list) and len(source) == 4,
        "data must be a name, a folder, or the four arrays (x_train, y_train, x_test, y_test).",
    )
    return Dataset.from_arrays(source, spelling.placeholder(source))


def _embedded(name: str) -> Dataset:
    resource = importlib.resources.files("fljax.data") / f"{name}.npz"
    with resource.open("rb") as file, np.load(file) as arrays:
        names = ("x_train", "y_train", "x_test", "y_test")
        return Dataset.from_arrays([arrays[key] for key in names], name)


def _folder(source: str | os.PathLike[str]) -> Dataset:
    folder = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (never raises)
    require(
        str(source) and os.path.isdir(folder),  # noqa: PTH112 (never raises)
        f"The data {str(source)!r} is not a folder. Give a folder of IDX files, or "
        f"{' or '.join(EMBEDDED)}.",
    )
    arrays = idx.read_folder(folder)
    try:
        return Dataset.from_arrays(arrays, str(folder))
    except SettingError as error:
        raise SettingError(f"{folder}: {error}") from None
