"""What is learnt: the type of the inputs, the loss, and what counts as a right answer."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax


class Predictions(NamedTuple):
    """For each sample, the predicted class, its softmax probability, and the loss."""

    classes: jax.Array
    confidence: jax.Array
    loss: jax.Array


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The loss of each sample, `[batch]`."""
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]))


@dataclasses.dataclass(frozen=True)
class Task:
    """One class for each input. Training and evaluation know their data only through this."""

    input_shape: tuple[int, ...]
    num_classes: int

    is_normalized: ClassVar[bool] = False  # By default.

    def inputs(self, count: int) -> jax.ShapeDtypeStruct:
        """The shape and type of a batch."""
        return jax.ShapeDtypeStruct((count, *self.input_shape), jnp.float32)

    def logits_shape(self, count: int) -> tuple[int, ...]:
        """What a model must give for a batch."""
        return count, self.num_classes

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """One for each sample."""
        return cross_entropy(logits, labels)

    def predictions(self, logits: jax.Array, labels: jax.Array) -> Predictions:
        """What the metrics count."""
        confidence = jax.nn.softmax(logits).max(axis=-1)
        return Predictions(logits.argmax(axis=-1), confidence, self.losses(logits, labels))


class Tables(Task):
    """Rows of features, each in its own units."""

    is_normalized = True


def task_for(input_shape: tuple[int, ...], num_classes: int) -> Task:
    return (Tables if len(input_shape) == 1 else Task)(input_shape, num_classes)
