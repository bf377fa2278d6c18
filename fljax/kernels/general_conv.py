"""Any channels-last convolution as matrix products, a few images at a time to stay in the cache."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax.kernels.layout import on_cpu
from fljax.kernels.windows import Windows, gather, gather_back

_BLOCK_VALUES = 2**17
_LEAST_ROWS = 256  # Of a product, so that reading the kernel is a small part of it.

# Winograd's F(4, 3) at the points 0, ±1, 2, −½ and ∞, which round least, as Vandermonde matrices.
_POINTS = np.array([0, 1, -1, 2, -0.5])


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_INPUT, _KERNEL, _OUTPUT = (
    matrix.astype(np.float32) for matrix in (np.linalg.inv(_powers(6)).T, _powers(3), _powers(4).T)
)


@dataclasses.dataclass(frozen=True)
class _Patches:
    """One product of the windows' values and the kernel."""

    windows: Windows
    groups: int

    def rows_per_image(self) -> int:
        return math.prod(self.windows.counts)

    def taps(self) -> int:
        return math.prod(self.windows.size)

    def weights(self, kernel: jax.Array) -> jax.Array:
        if self.groups == 1:
            return kernel.reshape(-1, kernel.shape[-1])
        return kernel.reshape(self.taps(), kernel.shape[-2], self.groups, -1)

    def spread(self, x: jax.Array) -> jax.Array:
        return gather(x.reshape(-1, x.shape[-1]), self.windows.rows(len(x)))

    def spread_back(self, grad: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        rows = self.windows.rows(shape[0])
        return gather_back(grad, rows, math.prod(shape[:-1])).reshape(shape)

    def product(self, spread: jax.Array, weights: jax.Array) -> jax.Array:
        if self.groups == 1:
            return spread.reshape(len(spread), -1) @ weights
        by_group = spread.reshape(*spread.shape[:2], self.groups, -1)
        return jnp.einsum("ntgi,tigo->ngo", by_group, weights).reshape(len(spread), -1)

    def collect(self, y: jax.Array, batch: int) -> jax.Array:
        return y.reshape(batch, *self.windows.counts, -1)

    def collect_back(self, grad: jax.Array) -> jax.Array:
        return grad.reshape(-1, grad.shape[-1])


@dataclasses.dataclass(frozen=True)
class _Winograd:
    """A 3×3 kernel at stride 1: 36 products for a tile of 4×4 outputs, in place of 144."""

    windows: Windows

    @functools.cached_property
    def _tiles(self) -> tuple[Windows, Windows]:
        """Of the input, and of the output."""
        spare = [-count % 4 for count in self.windows.counts]
        wider = tuple((a, b + c) for (a, b), c in zip(self.windows.padding, spare, strict=True))
        return (
            Windows.plain(self.windows.space, (6, 6), (4, 4), wider),
            Windows.plain(self.windows.counts, (4, 4), (4, 4), tuple((0, c) for c in spare)),
        )

    def rows_per_image(self) -> int:
        return math.prod(self._tiles[0].counts)

    def taps(self) -> int:
        return 36

    def weights(self, kernel: jax.Array) -> jax.Array:
        return _transform(_KERNEL, kernel.reshape(9, *kernel.shape[2:]))

    def spread(self, x: jax.Array) -> jax.Array:
        return _transform(_INPUT, gather(x.reshape(-1, x.shape[-1]), self._tiles[0].rows(len(x)).T))

    def spread_back(self, grad: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        rows = self._tiles[0].rows(shape[0]).T
        return gather_back(_transform(_INPUT.T, grad), rows, math.prod(shape[:-1])).reshape(shape)

    def product(self, spread: jax.Array, weights: jax.Array) -> jax.Array:
        return spread @ weights

    def collect(self, y: jax.Array, batch: int) -> jax.Array:
        rows, shape = self._tiles[1].rows(batch).T, (batch, *self.windows.counts)
        return gather_back(_transform(_OUTPUT, y), rows, math.prod(shape)).reshape(*shape, -1)

    def collect_back(self, grad: jax.Array) -> jax.Array:
        rows = self._tiles[1].rows(len(grad)).T
        return _transform(_OUTPUT.T, gather(grad.reshape(-1, grad.shape[-1]), rows))


def _transform(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """Applies the matrix down and across tiles whose values are on the first axis."""
    new, old = matrix.shape
    down = (matrix @ x.reshape(old, -1)).reshape(new, old, -1)
    return (np.broadcast_to(matrix, (new, new, old)) @ down).reshape(-1, *x.shape[1:])


_Form = _Patches | _Winograd


def conv(x: jax.Array, kernel: jax.Array, windows: Windows, groups: int = 1) -> jax.Array:
    """Correlates `[batch, *space, in]` with `[*size, in / groups, out]`."""
    form = _Winograd(windows) if _suits_winograd(x, kernel, windows) else _Patches(windows, groups)
    return _conv(form, x, form.weights(kernel))


def _suits_winograd(x: jax.Array, kernel: jax.Array, windows: Windows) -> bool:
    """The transforms must be shared by enough channels and enough tiles to pay off."""
    return (
        on_cpu()  # Elsewhere products round to TF32, which the transforms would magnify.
        and windows == Windows.plain(windows.space, (3, 3), (1, 1), windows.padding)
        and kernel.shape[2] == x.shape[-1]
        and min(kernel.shape[2:]) >= 16
        and min(windows.counts) > 2
        and len(x) * _Winograd(windows).rows_per_image() >= 16
    )


def _block(form: _Form, x: jax.Array) -> int:
    """The largest divisor of the batch whose windows fit in the cache."""
    if not on_cpu():
        return len(x)
    rows = max(_BLOCK_VALUES // (form.taps() * x.shape[-1]), _LEAST_ROWS)
    most = max(rows // form.rows_per_image(), 1)
    return max(size for size in range(1, min(most, len(x)) + 1) if len(x) % size == 0)


def _in_blocks(function: Callable[..., Any], total: Any, size: int, *arrays: jax.Array) -> Any:
    """Scans `function(total, blocks)` over the batch."""
    if size == len(arrays[0]):
        return function(total, arrays)
    blocks = tuple(x.reshape(-1, size, *x.shape[1:]) for x in arrays)
    total, results = jax.lax.scan(function, total, blocks)
    return total, jax.lax.collapse(results, 0, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _conv(form: _Form, x: jax.Array, weights: jax.Array) -> jax.Array:
    def on_block(_: None, blocks: Any) -> tuple[None, jax.Array]:
        return None, form.collect(form.product(form.spread(*blocks), weights), len(blocks[0]))

    return _in_blocks(on_block, None, _block(form, x), x)[1]


def _backward(form: _Form, saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weights = saved

    def on_block(total: jax.Array, blocks: Any) -> tuple[jax.Array, jax.Array]:
        # Spreading again is cheaper than fetching the spread values from memory.
        pull_back = jax.vjp(form.product, form.spread(blocks[0]), weights)[1]
        spread_grad, weights_grad = pull_back(form.collect_back(blocks[1]))
        return total + weights_grad, form.spread_back(spread_grad, blocks[0].shape)

    weights_grad, x_grad = _in_blocks(on_block, jnp.zeros_like(weights), _block(form, x), x, grad)
    return x_grad, weights_grad


_conv.defvjp(lambda form, x, weights: (_conv(form, x, weights), (x, weights)), _backward)
