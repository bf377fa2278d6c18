"""A user's arrays, at the door of a compiled program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax.values import SettingError, require

MAX_ROWS = 10_000  # Several rules hold a few matrices of n × n.
_ALIGNMENT = 64


def in_float32[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Results must not depend on whether the caller has switched JAX to 64 bits."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.enable_x64(False):
            return function(*args, **kwargs)

    return wrapped


def as_matrix(value: Any, name: str) -> Any:
    """Checks a float32 `[n, d]` with a row for each client."""
    matrix = _numbers(value, name, np.float32)
    require(
        matrix.ndim == 2 and matrix.size,
        f"{name} must be [clients, values], with no empty axis, not of shape {matrix.shape}. "
        "Flatten each client's update into one row.",
    )
    require(
        len(matrix) <= MAX_ROWS,
        f"{name} has {len(matrix):,} rows, and the limit is {MAX_ROWS:,}. A row is a client.",
    )
    return _aligned(matrix) if isinstance(matrix, np.ndarray) else matrix


def call[R](program: Callable[..., R], *arguments: Any, versions: Any = None) -> R:
    """Runs a program. JAX may read NumPy input in place, so it waits if there is any.

    Args:
        versions: A `fingerprint.Versions`, if the program holds a user's code.
    """
    result = versions.run(program, *arguments) if versions else program(*arguments)
    on_host = any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(arguments))
    return jax.block_until_ready(result) if on_host else result


def as_array(value: Any, name: str, shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
    """Checks an optional array's shape, and gives it this type."""
    if value is None:
        return None
    array = _numbers(value, name, dtype)
    require(array.shape == shape, f"{name} must have the shape {shape}, not {array.shape}.")
    return array


def check_values(array: Any, holds: Callable[[np.ndarray], Any], message: str) -> None:
    """Requires a property of an optional array, unless it is being traced and has no values."""
    if array is not None and not isinstance(array, jax.core.Tracer):
        require(holds(np.asarray(array)), message)


def _aligned(matrix: np.ndarray) -> np.ndarray:
    """JAX reads an aligned array in place. Its own copy of another is several times slower."""
    if matrix.flags.c_contiguous and matrix.ctypes.data % _ALIGNMENT == 0:
        return matrix
    memory = np.empty(matrix.nbytes + _ALIGNMENT, np.uint8)
    aligned = np.ndarray(matrix.shape, matrix.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    np.copyto(aligned, matrix)
    return aligned


def _numbers(value: Any, name: str, dtype: Any) -> Any:
    if isinstance(value, jax.Array) and value.dtype == dtype:  # A third of a small call's time.
        return value
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    try:
        array = jnp.asarray(value) if on_device else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SettingError(f"{name} is not a rectangular array of numbers: {error}") from None
    is_real = np.can_cast(array.dtype, np.float64, "same_kind")
    require(is_real, f"{name} must hold real numbers, not {array.dtype}.")
    with np.errstate(over="ignore", invalid="ignore"):  # What overflows is screened as infinite.
        converted = array.astype(dtype, copy=False)
    if not jnp.issubdtype(dtype, jnp.floating):
        wording = "True or False" if dtype == np.dtype(bool) else "whole numbers"
        check_values(
            array,
            lambda given: (given.astype(dtype) == given).all(),
            f"{name} must hold {wording}.",
        )
    return converted
