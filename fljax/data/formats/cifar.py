"""CIFAR-10 and CIFAR-100, in their binary and their Python batches."""

import codecs
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fljax.data.assembly import Part, assemble
from fljax.data.dataset import Dataset
from fljax.values import SettingError, require

_PIXELS = 3 * 32 * 32
_NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?", re.IGNORECASE)
_BATCHES = 5


def matches(file: Path) -> bool:
    return bool(_NAME.fullmatch(file.name))


def read(files: Sequence[Path], root: Path) -> Dataset:
    kinds = {(file.parent, file.suffix) for file in files}
    require(len(kinds) == 1, "It holds several sets of CIFAR batches. Give the folder of one.")
    names = {file.stem.lower(): file for file in files}
    hundred = "train" in names or "test" in names
    train = ["train"] if hundred else [f"data_batch_{i + 1}" for i in range(_BATCHES)]
    test = "test" if hundred else "test_batch"
    missing = [name for name in (*train, test) if name not in names]
    require(not missing, f"These CIFAR batches are missing: {', '.join(missing)}.")
    parts = [_batch(names[name], hundred) for name in (*train, test)]
    sizes = {name: len(part.labels) for name, part in zip(train, parts, strict=False)}
    require(len(set(sizes.values())) == 1, f"A batch is cut short. Their sizes are {sizes}.")
    return assemble(Part.join(parts[:-1]), parts[-1], str(root))


def _batch(file: Path, hundred: bool) -> Part:
    pixels, labels = _binary(file, hundred) if file.suffix else _pickled(file)
    require(
        pixels.dtype == np.uint8 and pixels.shape == (len(labels), _PIXELS),
        f"{file.name} has {len(labels)} labels for pixels of shape {pixels.shape}.",
    )
    require(
        labels.dtype.kind in "iu" and np.all(labels < (100 if hundred else 10)),
        f"{file.name} has labels that are not CIFAR's. Copy or download it again.",
    )
    return Part(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels)


def _binary(file: Path, hundred: bool) -> tuple[np.ndarray, np.ndarray]:
    content, before = np.fromfile(file, np.uint8), 2 if hundred else 1  # A coarse label first.
    require(
        content.size and content.size % (before + _PIXELS) == 0,
        f"{file.name} is not a whole number of CIFAR records. Copy or download it again.",
    )
    records = content.reshape(-1, before + _PIXELS)
    return records[:, before:], records[:, before - 1]


class _ArraysOnly(pickle.Unpickler):
    """A pickle can name any function to run. This one can only build arrays."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): _plain_dtype,
            ("numpy", "_reconstruct"): lambda *_: np.empty(0, np.uint8),
            ("numpy", "_frombuffer"): lambda data, dtype, shape, order: np.frombuffer(
                data, dtype
            ).reshape(shape, order=order),
            ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),
        }
        if (key := (module.partition(".")[0], name)) not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not an array")
        # The array class is only ever an argument; called, it could read raw pointers.
        return None if name == "ndarray" else allowed[key]


def _plain_dtype(code: str, *_: Any) -> np.dtype:
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "iu":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}")
    return dtype


def _pickled(file: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with file.open("rb") as stream:
            batch = _ArraysOnly(stream, encoding="latin1").load()
        batch = {key.decode() if isinstance(key, bytes) else key: batch[key] for key in batch}
        labels = batch["fine_labels" if "fine_labels" in batch else "labels"]
        return np.asarray(batch["data"]), np.asarray(labels).reshape(-1)
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        raise SettingError(f"{file.name} is not a readable CIFAR batch: {error!r}.") from None
