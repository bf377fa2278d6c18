import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest

from fljax.kernels import convolution, fourier
from fljax.kernels.pooling import pool_bias_relu
from fljax.kernels.rows import in_blocks
from fljax.models import Model

# batch, height, width, inputs; kernel rows, columns, outputs
SHAPES = [
    ((8, 28, 28, 1), (5, 5, 20)),
    ((8, 12, 12, 20), (5, 5, 50)),
    ((3, 17, 14, 3), (5, 5, 4)),
    ((1, 9, 12, 2), (3, 4, 1)),
    ((5, 7, 7, 6), (2, 2, 3)),
    ((2, 4, 5, 3), (1, 1, 2)),
]


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def assert_close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max())


def value_and_gradients(function, *arguments):
    value, pull_back = jax.vjp(function, *arguments)
    return value, pull_back(jnp.cos(jnp.arange(value.size, dtype=float)).reshape(value.shape))


def on_batch_first(kernel):
    return lambda x, *rest: jnp.moveaxis(kernel(jnp.moveaxis(x, 0, -1), *rest), -1, 0)


@pytest.mark.parametrize("form", [convolution.through_patches, convolution.through_fourier])
@pytest.mark.parametrize(("images", "kernel"), SHAPES)
def test_values_and_gradients_match_lax_conv(form, images, kernel):
    arguments = draw(images, (*kernel[:2], images[3], kernel[2]), kernel[2])
    got = jax.jit(value_and_gradients, static_argnums=0)(on_batch_first(form), *arguments)
    assert_close(
        got, jax.jit(value_and_gradients, static_argnums=0)(plain.conv_relu_pool, *arguments)
    )


def test_fourier_convolution_of_odd_maps_matches_lax_conv():
    arguments = draw((3, 11, 7, 4), (3, 2, 4, 5))
    got = value_and_gradients(on_batch_first(fourier.conv), *arguments)
    assert_close(got, value_and_gradients(plain.conv, *arguments))


def test_first_of_equal_values_gets_the_gradient_and_an_inactive_window_gets_none():
    windows = jnp.array([[1.0, 1, 1, 1], [0, 2, 2, 0], [0, 0, 3, 3], [-1, -2, -3, -4]])
    pool = lambda w: pool_bias_relu(w.T.reshape(1, 2, 1, 2, 1, 4), jnp.zeros(1)).sum()  # noqa: E731
    np.testing.assert_array_equal(jax.grad(pool)(windows), np.diag([1, 1, 1, 0]))


@pytest.mark.parametrize(("name", "count"), [("cnn", 431_080), ("logistic", 7_850)])
def test_models_have_the_published_size_and_initialisation(name, count):
    params = Model.resolve(name, (28, 28, 1), 10).init(jax.random.key(0)).params
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count
    for layer in params.values():
        bound = np.prod(layer["kernel"].shape[:-1]) ** -0.5
        assert 0.98 * bound < np.abs(layer["kernel"]).max() <= bound
        assert 0.3 * bound < np.abs(layer["bias"]).max() <= bound


@pytest.mark.parametrize("shape", [(28, 28, 1), (32, 32, 3), (19, 22, 1)])
def test_cnn_matches_the_plain_network_under_vmap(shape):
    model = Model.resolve("cnn", shape, 7)
    weights = model.init(jax.random.key(0))
    (images,) = draw((2, 3, *shape))

    def compare(forward):
        one = lambda x: value_and_gradients(forward, weights.params, x)  # noqa: E731
        return jax.jit(jax.vmap(one))(images)

    fast = compare(lambda params, x: model.logits(weights._replace(params=params), x))
    assert_close(fast, compare(plain.logits))


@pytest.mark.parametrize("count", [1, 4, 9])
def test_blocks_cover_every_row_once(count):
    np.testing.assert_array_equal(
        in_blocks(jnp.square, jnp.arange(count), size=4), np.arange(count) ** 2
    )
