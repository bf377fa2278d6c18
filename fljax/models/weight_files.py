"""A model's weights from other people's trees and files, and into files. Nothing is unpickled."""

import collections
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import serialization, traverse_util

from fljax import archive
from fljax.models import torch_layout
from fljax.models.adapter import Weights
from fljax.models.model import Model, is_nnx
from fljax.values import SettingError, conform, require, some

SUFFIXES = (".npz", ".msgpack", ".safetensors")
MAX_BYTES = 4 * 2**30

Layout = Literal["flax", "torch"]
Arrays = dict[str, np.ndarray]


def in_checkpoint(checkpoint: archive.Arrays) -> Weights:
    """A run's global model. Its variables are dicts, so this needs no template."""
    parts = (archive.under(f"state/weights/{part}", checkpoint) for part in Weights._fields)
    return Weights(*(traverse_util.unflatten_dict(part, sep="/") for part in parts))


def fitted(model: Model, given: Any, origin: Any) -> Weights:
    """This model's weights, from a file or a tree in either layout. All must match."""
    arrays, is_ordered = _arrays(given)
    try:
        if torch_layout.is_torch(arrays):
            arrays = torch_layout.read(model, arrays, is_ordered=is_ordered)
        return _restored(model, _under_our_names(arrays))
    except SettingError as error:
        raise SettingError(f"The model in {origin} is not {model.spell()}: {error}") from None


def is_torch_file(file: Any) -> bool:
    return os.path.isfile(file) and torch_layout.is_torch(_read(Path(file)))  # noqa: PTH113


def encoded(model: Model, weights: Weights, file: Path, layout: Any, like: Any = None) -> bytes:
    """The content of a file of this kind. Layers get the names that they have in `like`."""
    suffix, layout = _suffix(file), conform(layout, Layout, "layout")
    require(like is None or layout == "torch", "like gives PyTorch's names, so needs layout=torch.")
    arrays: Any = archive.flatten(weights)
    if layout == "torch":
        names, is_ordered = (None, False) if like is None else _arrays(like)
        try:
            arrays = torch_layout.write(model, arrays, names, is_ordered=is_ordered)
        except SettingError as error:
            raise SettingError(f"Cannot give {model.spell()} PyTorch's names: {error}") from None
    else:
        arrays = {name.removeprefix("buffers/"): x for name, x in arrays.items()}
    if suffix == ".msgpack":
        return serialization.msgpack_serialize(traverse_util.unflatten_dict(arrays, sep="/"))
    if suffix == ".safetensors":
        return safetensors.numpy.save({k: np.asarray(x, order="C") for k, x in arrays.items()})
    np.savez(stream := io.BytesIO(), allow_pickle=False, **arrays)
    return stream.getvalue()


def _suffix(file: Path) -> str:
    require(
        file.suffix.lower() in SUFFIXES,
        f"{file} is no {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file. PyTorch's own files can "
        "run code, so use safetensors.torch.save_file(model.state_dict(), 'model.safetensors').",
    )
    return file.suffix.lower()


def _arrays(given: Any) -> tuple[Arrays, bool]:
    """By name, and whether they are in the order in which they were saved."""
    if isinstance(given, str | os.PathLike):
        file = Path(given).expanduser()
        return _read(file), _suffix(file) == ".npz"
    if is_nnx(given):
        from fljax.models.nnx import weights_of

        given = weights_of(given)
    tree = given._asdict() if isinstance(given, Weights) else given
    require(isinstance(tree, Mapping), f"Expected a tree of weights, not {type(given).__name__}.")
    try:
        # A `state_dict` is ordered. A plain dict may come from a file that was sorted.
        return _flat(tree), isinstance(given, collections.OrderedDict)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SettingError(f"The weights must be arrays that NumPy can read: {error}") from None


def _flat(tree: Mapping[Any, Any], prefix: str = "") -> Arrays:
    arrays: Arrays = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            arrays |= _flat(value, f"{prefix}{key}/")
        else:
            arrays[f"{prefix}{key}"] = np.asarray(value)
    return arrays


def _read(file: Path) -> Arrays:
    suffix = _suffix(file)
    try:
        require(file.stat().st_size <= MAX_BYTES, f"it is above the limit of {MAX_BYTES >> 30} GiB")
        if suffix == ".safetensors":
            return safetensors.numpy.load_file(file)
        if suffix == ".msgpack":
            return _flat(serialization.msgpack_restore(file.read_bytes()))
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as content:
            return _flat(content)
    except Exception as error:  # A damaged file can make these readers raise nearly anything.
        raise SettingError(f"Cannot read {file}: {error}.") from None


def _under_our_names(arrays: Arrays) -> Arrays:
    """From a checkpoint, `Weights`, flax's variables, or its parameters alone."""
    arrays = {name.replace(".", "/"): x for name, x in arrays.items()}
    arrays = archive.under("state/weights", arrays) or arrays
    if not archive.under("params", arrays):
        return {f"params/{name}": x for name, x in arrays.items()}
    return {
        name if name.startswith(("params/", "buffers/")) else f"buffers/{name}": x
        for name, x in arrays.items()
    }


def _restored(model: Model, arrays: Arrays) -> Weights:
    wanted = archive.named(model.shapes)
    given: dict[str, Any] = {name: arrays.pop(name.replace(".", "/"), None) for name in wanted}
    given |= arrays
    faults = []
    for name, array in given.items():
        if name not in wanted:
            faults.append(f"{name} is in excess")
        elif array is None:
            faults.append(f"{name} is missing")
        elif array.shape != wanted[name].shape:
            faults.append(f"{name} is {list(array.shape)}, not {list(wanted[name].shape)}")
        elif array.dtype == "V2":  # An npz file keeps bfloat16 as bare bytes.
            given[name] = array.view(jnp.bfloat16)
        elif jnp.issubdtype(wanted[name].dtype, jnp.floating) != jnp.issubdtype(
            array.dtype, jnp.floating
        ):
            faults.append(f"{name} holds {array.dtype}, not {wanted[name].dtype}")
    require(not faults, f"{some(faults)}.")
    typed = {name: given[name].astype(like.dtype) for name, like in wanted.items()}
    return archive.restore(model.shapes, typed)
