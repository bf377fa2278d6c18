"""Unpadded convolution of small maps as real matrix products in the Fourier domain.

An unpadded convolution never wraps around, so a transform of the map's own size is enough. Rows
use the half-integer frequencies, where `2k` real values become exactly `k` complex ones with no
special case at zero or Nyquist. Columns use the ordinary DFT. Each complex product takes three
real ones, with the additions folded into the transforms. A 12×12 map under a 5×5 kernel then needs
216 products for each pair of channels in place of 1,600, and is as well conditioned as a DFT.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class _Transforms(NamedTuple):
    rows: np.ndarray  # [2k, height]
    columns: np.ndarray  # [3 width, 2 width]
    kernel: np.ndarray  # [3 k width, kernel height × kernel width]
    columns_back: np.ndarray  # [2 output width, 3 width]
    rows_back: np.ndarray  # [output height, 2k]


@functools.cache
def _transforms(height: int, width: int, kernel_height: int, kernel_width: int) -> _Transforms:
    k = -(-height // 2)
    down = np.exp(-1j * np.pi * np.outer(np.arange(k) + 0.5, np.arange(height)) / k)
    across = np.exp(-2j * np.pi * np.outer(np.arange(width), np.arange(width)) / width)
    rows = np.stack([down.real, down.imag], axis=1).reshape(2 * k, height)
    # [frequency, real or imaginary output, real or imaginary input, column]
    columns = np.array([[across.real, -across.imag], [across.imag, across.real]])
    columns = columns.transpose(2, 0, 1, 3)
    spectrum = np.einsum("fi,gj->fgij", down[:, :kernel_height], across[:, :kernel_width]).conj()
    # (a + ib)(c + id) from the products (a + b)c, a(d − c) and b(c + d).
    c, d = spectrum.real, spectrum.imag
    split, join = [[1, 1], [1, 0], [0, 1]], [[1, 0, -1], [1, 1, 0]]
    kept = columns[..., : width - kernel_width + 1]
    return _Transforms(
        rows=rows,
        columns=np.einsum("po,foiw->fpiw", split, columns).reshape(3 * width, 2 * width),
        kernel=np.stack([c, d - c, c + d], axis=2).reshape(3 * k * width, -1),
        columns_back=np.einsum("op,foiw->iwfp", join, kept).reshape(-1, 3 * width) / width,
        rows_back=rows[:, : height - kernel_height + 1].T / k,
    )


def multiply_adds(map_shape: tuple[int, ...], kernel_shape: tuple[int, ...]) -> int:
    """The work of `conv` for one image."""
    height, width = map_shape
    kernel_height, kernel_width, inputs, outputs = kernel_shape
    rows, out_rows, out_columns = height + 1, height - kernel_height + 1, width - kernel_width + 1
    into = rows * width * (height + 3 * width)
    back = rows * out_columns * (3 * width + out_rows)
    return into * inputs + 3 * rows * width // 2 * inputs * outputs + back * outputs


@jax.custom_vjp
def _product(weights: jax.Array, transposed: jax.Array, y: jax.Array) -> jax.Array:
    """`weights @ y`. A batched product with a transposed left side is slow, so it is supplied."""
    return weights @ y


_product.defvjp(
    lambda weights, transposed, y: (weights @ y, (transposed, y)),
    lambda saved, grad: (jnp.einsum("fob,fib->foi", grad, saved[1]), None, saved[0] @ grad),
)


def conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Correlates `[height, width, in, batch]` with `[rows, columns, in, out]`, without padding."""
    height, width, inputs, batch = x.shape
    kernel_height, kernel_width, _, outputs = kernel.shape
    matrices = _transforms(height, width, kernel_height, kernel_width)
    t = _Transforms(*(matrix.astype(x.dtype) for matrix in matrices))
    k = len(t.rows) // 2

    def per_row_frequency(matrix: np.ndarray, y: jax.Array) -> jax.Array:
        # A broadcast matrix makes a batched product, which needs no transpose of `y`.
        return jnp.broadcast_to(matrix, (k, *matrix.shape)) @ y.reshape(k, matrix.shape[1], -1)

    def spectrum(kernel: jax.Array) -> jax.Array:
        return (t.kernel @ kernel.reshape(t.kernel.shape[1], -1)).reshape(-1, *kernel.shape[2:])

    y = per_row_frequency(t.columns, t.rows @ x.reshape(height, -1))
    y = _product(spectrum(kernel.swapaxes(2, 3)), spectrum(kernel), y.reshape(-1, inputs, batch))
    y = t.rows_back @ per_row_frequency(t.columns_back, y).reshape(2 * k, -1)
    return y.reshape(len(t.rows_back), -1, outputs, batch)
