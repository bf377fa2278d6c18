"""The pixel pattern of DBA and FLIP: two rows of two bars."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from fljax.inversion import Trigger
from fljax.values import require


def bar_pixels(shape: tuple[int, ...], row: int, col: int) -> np.ndarray:
    """The (row, column) of each pixel, bar after bar: 16 pixels, or 24 from 32×32 upwards."""
    require(len(shape) == 3, f"A pixel trigger needs images, not inputs of shape {shape}.")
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


def paint(shape: tuple[int, ...], pixels: np.ndarray, value: Any, chosen: Any = True) -> Trigger:
    """The trigger that sets the chosen pixels to `value` in all channels."""
    mask = jnp.zeros((*shape[:2], 1)).at[*pixels.T, 0].set(jnp.asarray(chosen, jnp.float32))
    return Trigger(mask, jnp.full(shape, value))
