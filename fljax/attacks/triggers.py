"""The pattern of DBA and FLIP, two rows of two bars, and its counterpart for tables."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from fljax.inversion import Trigger
from fljax.values import require

_MOST_FEATURES = 16


def places(shape: tuple[int, ...], row: int, col: int) -> np.ndarray:
    """The index of each pixel or feature of the trigger, `[count, axes]`."""
    return _bar_pixels(shape, row, col) if len(shape) == 3 else _features(shape[0], row, col)


def covered(stored: np.ndarray, places: np.ndarray) -> np.ndarray:
    """What stored inputs have where the trigger goes, `[n, count, channels]`."""
    values = np.atleast_3d(stored[:, *places.T])
    return values / 255 if stored.dtype == np.uint8 else values


def _features(width: int, row: int, col: int) -> np.ndarray:
    count = min(_MOST_FEATURES, -(-width // 4))
    require(
        row == 0 and col + count <= width,
        f"The trigger of {count} features at row={row}, col={col} falls outside the table's "
        f"{width}. Use row 0 and a col up to {width - count}.",
    )
    return col + np.arange(count)[:, None]


def _bar_pixels(shape: tuple[int, ...], row: int, col: int) -> np.ndarray:
    """The (row, column) of each pixel, bar after bar: 16 pixels, or 24 from 32×32 upwards."""
    length, step, drop = (6, 9, 4) if min(shape[:2]) >= 32 else (4, 6, 3)
    spare_rows, spare_columns = shape[0] - drop - 1, shape[1] - step - length
    extent = f"The {drop + 1}×{step + length} trigger"
    image = f"{shape[0]}×{shape[1]} images"
    require(min(spare_rows, spare_columns) >= 0, f"{extent} does not fit in {image}.")
    require(
        row <= spare_rows and col <= spare_columns,
        f"{extent} at row={row}, col={col} falls outside the {image}. "
        f"Use a row up to {spare_rows} and a col up to {spare_columns}.",
    )
    down, across, along = np.indices((2, 2, length)).reshape(3, -1)
    return np.stack([row + drop * down, col + step * across + along], axis=1)


def paint(shape: tuple[int, ...], places: np.ndarray, value: Any, chosen: Any = True) -> Trigger:
    """The trigger that sets the chosen places to `value`, one number or one for each channel."""
    mask = jnp.zeros(shape[:2]).at[*places.T].set(jnp.asarray(chosen, jnp.float32))
    pattern = jnp.full(shape, jnp.asarray(value, jnp.float32))
    return Trigger(mask[..., None] if len(shape) == 3 else mask, pattern)
