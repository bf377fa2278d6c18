"""NumPy archives, under the names that people give their arrays."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fljax.data.assembly import Part, assemble, one_per_split, split_named_in
from fljax.data.dataset import MAX_BYTES, Dataset
from fljax.values import SettingError, require

_ROLES = {
    "inputs": {"x", "features", "data", "images", "inputs"},
    "labels": {"y", "label", "labels", "target", "targets"},
    "clients": {"client", "clients"},
}


def matches(file: Path) -> bool:
    return file.suffix.lower() == ".npz"


def read(files: Sequence[Path], root: Path) -> Dataset:
    parts = [part for file in one_per_split(files, root) for part in _parts(file)]
    require(len(parts) <= 2, "Both npz files have splits of their own. Give one.")
    return assemble(parts[0], parts[1] if parts[1:] else None, str(root), renumber=True)


def _parts(file: Path) -> list[Part]:
    try:
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require(size <= MAX_BYTES, f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
        with np.load(file, allow_pickle=False) as arrays:
            return [
                Part(**{role: arrays[name] for role, name in names.items()})
                for names in _names_by_split(arrays.files)
            ]
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise SettingError(f"Cannot read {file.name}: {str(error).rstrip('.')}.") from None


def _names_by_split(names: Sequence[str]) -> list[dict[str, str]]:
    found: dict[Any, dict[str, str]] = {}
    for name in names:
        words = set(re.findall("[a-z]+", name.lower())) - {"id", "ids"}
        split = split_named_in([name])
        for role, known in _ROLES.items():
            if words & known and len(words) == 1 + bool(split):
                taken = found.setdefault(split, {}).setdefault(role, name)
                require(taken == name, f"both {taken} and {name} could be the {role}")
    # Client ids are the training samples', whether or not their name says so.
    train = found.get(None, {}) | found.get("train", {})
    splits = [train, *filter(None, [found.get("test") or found.get("validation")])]
    require(
        all({"inputs", "labels"} <= set(split) for split in splits),
        f"it has the arrays {', '.join(names)}. Name them x and y, or x_train, y_train, x_test "
        "and y_test",
    )
    return splits
