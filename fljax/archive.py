"""Pytrees as named arrays in an `.npz` file. Nothing is pickled."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from fljax.values import SettingError, require

FORMAT = 2  # Of a run's folder, and of every archive in it.
CHECKPOINT = "checkpoint.npz"

Arrays = Mapping[str, Any]


def named(tree: Any) -> dict[str, Any]:
    """Names each leaf by its path, as in `weights/params/Dense_0/kernel`."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def flatten(tree: Any) -> dict[str, np.ndarray]:
    """`named`, as plain arrays."""
    return {name: to_numpy(leaf) for name, leaf in named(tree).items()}


def to_numpy(leaf: Any) -> np.ndarray:
    """Any leaf as a plain array, even a random key."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def restore(template: Any, arrays: Arrays) -> Any:
    """The inverse of `flatten`, given a tree of the shapes and types."""

    def fill(path: Any, like: Any) -> Any:
        name, keyed = _name(path), is_key(like)
        plain = jax.eval_shape(jax.random.key_data, like) if keyed else like
        require(name in arrays, f"it lacks {name}")
        array = arrays[name]
        array = array.view(plain.dtype) if array.dtype.kind == "V" else array  # As bfloat16 is.
        require(
            (array.shape, array.dtype) == (plain.shape, plain.dtype),
            f"its {name} is {array.dtype}{list(array.shape)}, not {plain.dtype}{list(plain.shape)}",
        )
        return jax.random.wrap_key_data(array) if keyed else array

    return jax.tree.map_with_path(fill, template)


def under(prefix: str, arrays: Arrays) -> dict[str, Any]:
    """The arrays whose names start with `prefix/`, without it."""
    start = f"{prefix}/"
    return {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}


def write(stream: BinaryIO, arrays: Arrays) -> None:
    np.savez(stream, allow_pickle=False, format=FORMAT, **arrays)


def read(
    file: str | os.PathLike[str], remedy: str = "", only: tuple[str, ...] = ("",)
) -> dict[str, Any]:
    """Reads all arrays, or those whose names start with one of `only`. That checks their CRCs."""
    try:
        with Path(file).open("rb") as stream:
            return read_stream(stream, file, only)
    except SettingError:
        raise
    except Exception as error:  # A changed byte in a header can raise nearly anything.
        cause = getattr(error, "strerror", None) or "it is damaged"
        raise SettingError(f"Cannot read {file}: {cause}. {remedy}".strip()) from error


def read_stream(
    stream: BinaryIO, name: Any = "The archive", only: tuple[str, ...] = ("",)
) -> dict[str, Any]:
    """The inverse of `write`."""
    with np.lib.npyio.NpzFile(stream) as content:
        arrays = {key: content[key] for key in content if key.startswith(("format", *only))}
    require_known_format(int(arrays.pop("format")), name)
    return arrays


def require_known_format(version: Any, file: Any) -> None:
    require(
        version in range(1, FORMAT + 1),
        f"{file} has the format {version}. Upgrade fljax to open it.",
    )


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
