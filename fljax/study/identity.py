"""Whether two runs are the same experiment."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import marshal
import re
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fljax import spelling
from fljax.data import Dataset
from fljax.engine import archive
from fljax.engine.simulation import Simulation

_LIBRARIES = {"abc", "builtins", "dataclasses", "flax", "fljax", "jax", "numpy", "optax", "typing"}
INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib")))  # Where other code than yours is.
_ADDED_SINCE_NAMES = {"precision": "float32", "client_column": ""}  # Of files, which are hashes.
_ADDED_FIELDS = {"label": "", "proximal": "0.0", "init_from": ""} | _ADDED_SINCE_NAMES
_ADDED_ARGUMENTS = {  # Release by release.
    "stamping": ["inverter=neural_cleanse"],
    "lin": [
        "inverter=neural_cleanse, variant='once', budget=1.0, epochs=10, batch_size=64, lr=0.01, "
        "short_steps=50",
        "score='loss_change'",
    ],
}


def identify(simulation: Simulation) -> dict[str, str]:
    """Everything that decides a run's rows, by name. More `rounds` only add rows."""
    identity = {name: str(value) for name, value in simulation.settings().items()}
    del identity["rounds"]
    identity["data"] = identify_data(simulation.dataset)
    if simulation.first_weights:
        leaves = jax.tree.leaves(simulation.first_weights)
        identity["init_from"] = f"content {_hash(*map(_content, leaves))}"
    for name, component in simulation.components().items():
        parts = list(_walk(component, seen={}))
        if identity[name].startswith("<") or any(map(_is_unspelt, parts)):
            identity[name] += f" with source {_hash(*map(_content, parts))}"
    return identity


def identify_data(dataset: Dataset) -> str:
    return f"content {dataset.digest[:16]}"


def differences(stored: Mapping[str, str], identity: Mapping[str, str]) -> list[str]:
    """How a folder's experiment, perhaps from an earlier release, differs from this one."""
    stored = upgraded(stored)
    return [
        f"{name} is {stored.get(name)} there and {value} here"
        for name, value in identity.items()
        if stored.get(name) != value
    ]


def upgraded(stored: Mapping[str, str]) -> dict[str, str]:
    """Adds the settings that did not exist yet, with the values that do what was done then."""
    identity = _ADDED_FIELDS | dict(stored)
    if "defense" in identity:  # `stamping` was stored under this name.
        identity["defense"] = re.sub(
            r"^all_targets(?=\(.*, bank=)", "stamping", identity["defense"]
        )
    for added in _ADDED_ARGUMENTS.get(str(identity.get("defense")).partition("(")[0], []):
        if f"{added.partition('=')[0]}=" not in identity["defense"]:
            identity["defense"] = f"{identity['defense'].removesuffix(')')}, {added})"
    return identity


def for_naming(identity: Mapping[str, str]) -> dict[str, str]:
    """Without the later fields at their defaults, so that stored files keep their names."""
    return {k: v for k, v in identity.items() if (k, v) not in _ADDED_SINCE_NAMES.items()}


def folder_name(identity: Mapping[str, str], kinds: Sequence[str], mark: str) -> str:
    """The names of these components, and a hash of `mark`."""
    names = [re.split(r"[^\w.]", identity[kind])[0][-40:] or "own" for kind in kinds]
    return "-".join([*names, digest(mark)])


def default_folder(simulation: Simulation) -> Path:
    """A folder under `runs/` that no other experiment would choose."""
    identity, rounds = for_naming(identify(simulation)), simulation.experiment.rounds
    return Path("runs", folder_name(identity, ("attack", "defense"), repr((identity, rounds))))


def digest(text: str) -> str:
    """A short hash, for the name of a file."""
    return _hash(text.encode())[:10]


def _hash(*parts: bytes) -> str:
    return hashlib.sha256(b"|".join(parts)).hexdigest()[:16]


def _is_unspelt(value: Any) -> bool:
    return _is_users_code(value) or isinstance(value, np.ndarray)


def _is_users_code(value: Any) -> bool:
    is_code = isinstance(value, type) or inspect.isfunction(value)
    return is_code and not _is_library(str(value.__module__))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _walk(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """A value, its fields, and the user's classes, functions and constants that those reach."""
    yield value
    if not spelling.is_literal(value) and id(value) not in seen:
        seen[id(value)] = value  # Holding it keeps its id from being reused.
        for part in _parts(value):
            yield from _walk(part, seen)


def _parts(value: Any) -> list[Any]:
    if _is_users_code(value) and isinstance(value, type):
        return [*value.__bases__, *filter(inspect.isfunction, vars(value).values())]
    if _is_users_code(value):
        return _reached(inspect.unwrap(value))
    if isinstance(value, functools.partial):
        return [value.func, value.args, tuple(value.keywords.items())]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))]
    if isinstance(value, list | tuple | dict):
        return list(value.items() if isinstance(value, dict) else value)
    # A jitted function, or an object that is called like one.
    wrapped = getattr(value, "__wrapped__", None)
    return [wrapped] if wrapped else [type(value), vars(value)] if _has_users_state(value) else []


def _is_users_module(value: Any) -> bool:
    file = getattr(value, "__file__", None) if inspect.ismodule(value) else None
    return bool(file) and not str(file).startswith(INSTALLED) and not _is_library(value.__name__)


def _reached(function: Any) -> list[Any]:
    """A function's defaults, and what it names in its closure, its module and the user's others."""
    reached, home = inspect.getclosurevars(function), inspect.getmodule(function)
    named = sorted((dict(reached.globals) | dict(reached.nonlocals)).items())
    found = [(home, name, value) for name, value in named] + [
        (module, name, vars(module)[name])
        for _, module in named
        if _is_users_module(module)
        for name in function.__code__.co_names
        if name in vars(module)
    ]
    parts = [function.__defaults__]
    for module, name, value in found:
        # A list or dict may be a log that grows, so what counts is how the file defines it.
        parts += _definitions(module, name) if isinstance(value, list | dict) else [value]
    return parts


def _definitions(module: Any, name: str) -> list[str]:
    """The text of a module's top-level assignments to this name."""
    with contextlib.suppress(OSError, TypeError, SyntaxError):  # A prompt has no source.
        statements = ast.parse(inspect.getsource(module)).body
        texts = [ast.unparse(s) for s in statements if isinstance(s, ast.Assign | ast.AnnAssign)]
        return [text for text in texts if re.match(rf"{name}\b", text)]
    return []


def _has_users_state(value: Any) -> bool:
    return callable(value) and _is_users_code(type(value)) and hasattr(value, "__dict__")


def _content(value: Any) -> bytes:
    if spelling.is_literal(value):
        return repr(value).encode()
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return archive.to_numpy(value).tobytes()
    if _is_users_code(value):
        with contextlib.suppress(OSError, TypeError):  # Code typed at a prompt has no source.
            return inspect.getsource(value).encode()
        if inspect.isfunction(value):
            return marshal.dumps(value.__code__, 2)  # Later versions depend on reference counts.
    return str(getattr(value, "__qualname__", "")).encode()
