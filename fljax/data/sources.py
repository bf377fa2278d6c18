"""Turns the `data` setting into a data set."""

import importlib.resources
import os
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fljax import spelling
from fljax.data import files, tfds
from fljax.data.assembly import Part, assemble
from fljax.data.dataset import Dataset
from fljax.data.formats.tables import Columns
from fljax.values import SettingError, require

EMBEDDED = {"mnist_5k": "5,000 MNIST digits inside the package: 4,000 to train, 1,000 to test."}
_TFDS_NAME = re.compile(r"[A-Za-z][\w-]*(/[\w-]+)?(:[\d.*]+)?")


def load(source: Any, label: str = "", client_column: str = "") -> Dataset:
    """Loads a named set, a file or folder, or arrays.

    Args:
        source: Arrays are `(x, y)` or `(x_train, y_train, x_test, y_test)`, and then perhaps the
            client of each training sample.
        label: For a table, the column of the labels.
        client_column: For a table, the column that says which client holds each row.
    Example:
        >>> load("mnist_5k").train.inputs.shape
        (4000, 28, 28, 1)
    """
    named = Columns(label, client_column)
    if isinstance(source, str):
        spelling.refuse_placeholder(source, "data")
    embedded = [name for name in EMBEDDED if isinstance(source, str) and _is_name(source, name)]
    if isinstance(source, str | os.PathLike) and not embedded:
        path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (never raises)
        if str(source) and os.path.exists(path):  # noqa: PTH110 (never raises)
            dataset = files.load(path, named)
            for note in dataset.notes:
                warnings.warn(f"{path}: {note}", stacklevel=2)
            return dataset
        require(
            isinstance(source, str) and _TFDS_NAME.fullmatch(source),
            f"The data {str(source)!r} is not a file, a folder or a name. See `fljax list`.",
        )
    named.refuse("the data is no table in a file")
    if isinstance(source, Dataset):
        return source
    if isinstance(source, str):
        return _embedded(embedded[0]) if embedded else tfds.load(source)
    return _arrays(source)


def _is_name(text: str, name: str) -> bool:
    return spelling.normalize(text) == spelling.normalize(name)


def _embedded(name: str) -> Dataset:
    resource = importlib.resources.files("fljax.data") / f"{name}.npz"
    with resource.open("rb") as file, np.load(file) as arrays:
        names = ("x_train", "y_train", "x_test", "y_test")
        return Dataset.from_arrays([arrays[key] for key in names], name)


def _arrays(source: Any) -> Dataset:
    require(
        isinstance(source, tuple | list) and 2 <= len(source) <= 5,
        "data must be a name, a path, the two arrays (x, y), or the four arrays (x_train, y_train, "
        "x_test, y_test). The client of each training sample may follow them.",
    )
    train = Part(source[0], source[1], clients=source[-1] if len(source) % 2 else None)
    test = Part(*source[2:4]) if len(source) >= 4 else None
    try:
        return assemble(train, test, spelling.placeholder(source))
    except SettingError:
        raise
    except ValueError as error:
        raise SettingError(f"The data are not rectangular arrays: {error}") from None
