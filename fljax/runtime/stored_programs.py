"""Lets a command load a finished program, where JAX's own cache would trace and lower it first.

A program is found by fljax's source, the libraries, JAX's settings and the form of its arguments.
Those decide it only while no other code runs, so scripts and users' plug-ins never get one.
"""

import contextlib
import copyreg
import dataclasses
import importlib.metadata
import os
import pickle
import re
import tempfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from fljax.fingerprint import digest

_TESTED_JAX = (0, 12)
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy")
_MOST_FILES, _MOST_LOADED = 256, 8  # Each loaded one holds mappings, of which Linux allows 65,530.
_DYNAMIC = (jax.Array, np.ndarray, np.generic, int, float)


@dataclasses.dataclass
class _Store:
    folder: Path | None = None
    code: str = ""
    loaded: dict[Any, Any] = dataclasses.field(default_factory=dict)  # The latest used is last.


_STORE = _Store()
_in_use = jax.make_user_context(False)  # So that JAX reuses nothing from outside the block.


def keep_in(folder: Path) -> None:
    """Its files hold machine code and are unpickled, so nobody else may be able to write there."""
    if jax.__version_info__[:2] != _TESTED_JAX:  # Its serialisation is experimental.
        return
    # JAX compares its one default layout by identity, and unpickling would make a second.
    copyreg.pickle(type(_default_layout()), lambda _: (_default_layout, ()))
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = map(importlib.metadata.version, _LIBRARIES)
    processor = np.show_config(mode="dicts")["SIMD Extensions"]
    _STORE.folder = folder
    _STORE.code = digest(*(file.read_bytes() for file in sources), *versions, processor)


def _default_layout() -> Any:
    return jax.typeof(0.0).layout


def used(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """Whether the block's programs are stored. Only those of one process on a CPU ever are."""
    is_plain = jax.default_backend() == "cpu" and jax.process_count() == 1
    return _in_use(wanted and is_plain and _STORE.folder is not None)


def compiled(program: Any, *arguments: Any) -> Any:
    """A jitted function's executable for these arguments."""
    if not _in_use.value:
        return program.lower(*arguments).compile()
    leaves, structure = jax.tree.flatten(arguments)
    key = (program, structure, *map(_form, leaves))
    _STORE.loaded[key] = _STORE.loaded.pop(key, None) or _load_or_compile(program, arguments, key)
    if len(_STORE.loaded) > _MOST_LOADED:
        del _STORE.loaded[next(iter(_STORE.loaded))]
    return _STORE.loaded[key]


def call(program: Any, *arguments: Any) -> Any:
    """`program(*arguments)`. Its static arguments must be objects, such as a `Model`."""
    if not _in_use.value:
        return program(*arguments)
    return compiled(program, *arguments)(*_without_static(arguments))


def _without_static(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    is_leaf = jax.tree_util.all_leaves
    return tuple(x for x in arguments if isinstance(x, _DYNAMIC) or not is_leaf([x]))


def _form(leaf: Any) -> Any:
    if not isinstance(leaf, _DYNAMIC):
        return leaf
    return jax.typeof(leaf), getattr(leaf, "sharding", None), getattr(leaf, "committed", None)


def _text(forms: Any) -> str:
    """Equal from one process to the next."""
    return re.sub(r"(<function \S+) at 0x\w+", r"\1", repr(forms))


def _load_or_compile(program: Any, arguments: tuple[Any, ...], key: tuple[Any, ...]) -> Any:
    assert _STORE.folder
    form = _text(key[1:])
    settings = sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS")
    name = f"{program.__module__}.{program.__name__}-{digest(_STORE.code, form, *settings)}"
    file = _STORE.folder / name
    with contextlib.suppress(Exception):  # A missing or damaged file only costs time.
        content, outputs, ids = pickle.loads(zlib.decompress(file.read_bytes()))
        inputs = jax.tree.structure((_without_static(arguments), {}))
        file.touch()
        return serialize_executable.deserialize_and_load(
            content, inputs, outputs, execution_devices=[jax.devices()[id] for id in ids]
        )
    executable = _afresh(program.lower(*arguments))
    with contextlib.suppress(OSError, ValueError):  # So does one that cannot be stored.
        content, _, outputs = serialize_executable.serialize(executable)
        ids = [device.id for device in executable.runtime_executable().local_devices()]
        _write(file, zlib.compress(pickle.dumps((content, outputs, ids)), 1))  # It has a checksum.
    return executable


def _afresh(lowered: jax.stages.Lowered) -> Any:
    """A program that came from JAX's own cache loses its kernels when it is serialised again."""
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        return lowered.compile()
    finally:
        jax.config.update("jax_enable_compilation_cache", True)


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent.parent) as draft:
        Path(draft, file.name).write_bytes(content)
        Path(draft, file.name).replace(file)
    for old in sorted(file.parent.iterdir(), key=os.path.getmtime)[:-_MOST_FILES]:
        old.unlink()
