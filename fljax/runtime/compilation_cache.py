"""JAX's persistent cache of compiled programs, kept private."""

import contextlib
import os
import platform
import warnings
from pathlib import Path

import jax

from fljax.data import cache
from fljax.fingerprint import digest
from fljax.runtime import stored_programs

_MOST_BYTES = 2**30
_WORTH_KEEPING = 0.2  # Seconds of compiling.


def keep_compiled_programs() -> None:
    """Lets later processes reuse what this one compiles. Call it in a script, before any run.

    Whoever can write to that cache can run code as you. So it is a folder that only you can enter,
    one for each machine, and it is not used otherwise. JAX's own setting of the folder wins.
    """
    _switch_on()


def keep_whole_programs() -> None:
    """For a command, which can also skip tracing."""
    if (folder := _switch_on()) and jax.config.values["jax_enable_compilation_cache"]:
        stored_programs.keep_in(folder / "whole")


def _switch_on() -> Path | None:
    """Returns the private folder, if that is now in use."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return None
    folder = cache.folder() / f"compiled-{digest(platform.node())}"
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        status = folder.lstat()
        if status.st_uid != os.getuid() or status.st_mode & 0o077:
            warnings.warn(f"{folder} is not private, so programs are not cached.", stacklevel=3)
            return None
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTH_KEEPING)
        return folder
    return None
