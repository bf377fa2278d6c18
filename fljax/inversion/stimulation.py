"""ABS: finds channels that raise one class whatever the input, and inverts towards them.

References:
    Liu et al., ABS: Scanning Neural Networks for Back-doors by Artificial Brain Stimulation, 2019.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fljax.data import Samples
from fljax.inversion.methods import Method, Objective
from fljax.kernels.rows import keep, select
from fljax.models import Model, Weights, hidden
from fljax.training.local import shuffled
from fljax.trigger import Trigger, squares
from fljax.values import Count, Index, Iterations, Positive, Share

_LEVELS, _REACH = 5, 8  # A channel is set to k · 8/5 of the layer's largest value, for k below 5.
_OTHER_CHANNELS = 1e-4
_VISIBLE = 0.01  # A pixel of the mask above this counts towards its area.
_SIZE_COSTS = (500.0, 1000.0)  # Above an area of side², and above (side + 2)².
_STIMULI_AT_ONCE = 10


class Candidates(NamedTuple):
    """For each class, the channel that raises it most surely. The layer is −1 if there is none."""

    layer: jax.Array
    channel: jax.Array


class ABS(Method, name="abs"):
    """Stimulates each channel, and inverts towards the one that raises a class (Liu et al., 2019).

    The constants are those of the ABS repository. `strength` and its use in a defence are ours.
    """

    images: Iterations = 20  # Clean ones, on which channels are stimulated.
    dissent: Index = 2  # Images that may vote for another class.
    side: Count = 8  # Of the first square. A mask of its area costs nothing.
    min_success: Share = 0.8
    # Of ABS's loss beside the cross-entropy. At 1 it swamps that, and searches fail.
    strength: Positive = 5e-5

    revision = 2

    def start(self, key: jax.Array, count: int, shape: tuple[int, ...]) -> Trigger:
        noise_key, place_key = jax.random.split(key)
        room = jnp.maximum(jnp.array(shape[:2]) - self.side, 0) + 1
        corners = jax.random.randint(place_key, (count, 2), 0, room)
        mask = jnp.tanh(jnp.where(squares(corners, self.side, shape), 2.0, -2.0)) / 2 + 0.5
        return super().start(noise_key, count, shape)._replace(mask=mask)

    def examine(self, key: jax.Array, model: Model, weights: Weights, clean: Samples) -> Candidates:
        images, labels = clean.take(shuffled(key, clean.labels >= 0)[: self.images])
        best = Candidates(*jnp.full((2, model.num_classes), -1))
        highest = jnp.full(model.num_classes, -jnp.inf)
        for layer, values in enumerate(hidden.activations(model, weights, images)[1]):
            levels = jnp.arange(_LEVELS) * _REACH / _LEVELS * keep(labels >= 0, values).max()
            logits = _stimulated(model, weights, images, layer, values.shape[-1], levels)
            scores = self._scores(logits, labels)
            better = scores.max(axis=0) > highest
            found = Candidates(jnp.full_like(best.layer, layer), scores.argmax(axis=0))
            best = select(better, found, best)
            highest = jnp.maximum(highest, scores.max(axis=0))
        return best

    def objective(self, model: Model, weights: Weights, findings: Candidates) -> Objective:
        layers = functools.partial(hidden.activations, model, weights)
        return _Excitation(functools.partial(model.logits, weights), layers, findings, self)

    def _scores(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """From `_stimulated` logits to `[channels, classes]`, with −∞ for no candidate."""
        classes = jnp.arange(logits.shape[-1])
        elevations, votes = jax.lax.top_k(logits[:, 1:].max(axis=1) - logits[:, 0], 2)
        real = labels[:, None] >= 0
        voters = real & (votes[..., :1] == classes)
        witnesses = voters & (labels[:, None] != classes)
        margins = elevations[..., :1] - elevations[..., 1:]
        smallest = jnp.where(witnesses, margins, jnp.inf).min(axis=1)
        agreed = (voters.sum(axis=1) >= real.sum() - self.dissent) & witnesses.any(axis=1)
        # A channel without any effect has all elevations equal, and is nobody's candidate.
        return jnp.where(agreed & (smallest > 0), smallest, -jnp.inf)


def _stimulated(
    model: Model, weights: Weights, images: jax.Array, layer: int, width: int, levels: jax.Array
) -> jax.Array:
    """The logits with one channel set to one level, `[channels, levels, images, classes]`."""

    def run(stimulus: jax.Array) -> jax.Array:
        channel, level = jnp.divmod(stimulus, len(levels))

        def overwrite(number: int, x: jax.Array) -> jax.Array:
            chosen = jnp.arange(x.shape[-1]) == channel
            return jnp.where(chosen, levels[level], x) if number == layer else x

        return hidden.logits_through(model, weights, images, overwrite)

    count = width * len(levels)
    at_once = _STIMULI_AT_ONCE if count % _STIMULI_AT_ONCE == 0 else len(levels)
    logits = jax.lax.map(run, jnp.arange(count), batch_size=at_once)
    return logits.reshape(width, len(levels), *logits.shape[1:])


@dataclasses.dataclass(frozen=True)
class _Excitation(Objective):
    layers: Callable[[jax.Array], tuple[jax.Array, list[jax.Array]]]
    candidates: Candidates
    settings: ABS

    def forward(self, images: jax.Array, targets: jax.Array) -> tuple[jax.Array, Any]:
        logits, layers = self.layers(images)
        loss = jnp.zeros(len(images))
        for number, x in enumerate(layers):
            chosen = jnp.arange(x.shape[-1]) == self.candidates.channel[targets, None]
            signed = jnp.where(chosen, -1, _OTHER_CHANNELS) * (x + jax.nn.relu(x)).sum(axis=1)
            loss += jnp.where(self.candidates.layer[targets] == number, signed.sum(axis=1), 0)
        return logits, self.settings.strength * loss

    def size_cost(self, trigger: Trigger, adapted: jax.Array) -> jax.Array:
        area, side = (trigger.mask > _VISIBLE).sum(axis=(1, 2, 3)), self.settings.side
        cost = jnp.where(area <= side**2, 0, jnp.where(area <= (side + 2) ** 2, *_SIZE_COSTS))
        return self.settings.strength * cost

    def bar(self, wanted: Any) -> Any:
        return self.settings.min_success
