"""Evaluation of the global model, with the test set divided among the devices."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fljax.attacks import Attack
from fljax.data import Samples, as_inputs
from fljax.engine.placement import Placement
from fljax.kernels.layout import on_cpu
from fljax.kernels.rows import in_blocks
from fljax.models import Model, Weights
from fljax.training.evaluation import Tally, predictions, tally, tally_by_class

_CPU_BLOCK, _ACCELERATOR_BLOCK = 64, 2048


class Scores(NamedTuple):
    accuracy: Tally
    attack_success: Tally  # Of nothing, if there is no backdoor.
    rejected: Tally  # Of the clean inputs.
    loss: jax.Array
    constant: jax.Array  # Whether all clean inputs get the same class.
    by_class: dict[str, Tally]  # At the first threshold; `hits` and `total` are `[classes]`.


@functools.partial(jax.jit, static_argnames=("model", "placement"))
def score(
    model: Model,
    placement: Placement,
    weights: Weights,
    attack: tuple[Attack, Any],
    test: Samples,
    thresholds: jax.Array,
) -> Scores:
    """Measures the model on clean inputs, and on those of the attack, given with its state."""

    def predict_block(shared: Any, block: Samples) -> Any:
        weights, (attack, state) = shared
        clean = Samples(as_inputs(block.inputs), block.labels)
        triggered = attack.test_inputs(state, clean)
        return [
            (predictions(model.logits(weights, inputs), labels), labels)
            for inputs, labels in ([clean] if triggered is None else [clean, triggered])
        ]

    def predict_share(shared: Any, share: Samples) -> Any:
        size = _CPU_BLOCK if on_cpu() else _ACCELERATOR_BLOCK
        return in_blocks(functools.partial(predict_block, shared), share, size=size)

    predict = functools.partial(placement.split, predict_share, (weights, attack))
    (clean, labels), *backdoor = predict(test)
    success = tally(clean, labels, thresholds, counted=False)
    by_class = functools.partial(tally_by_class, threshold=thresholds[0], size=model.num_classes)
    rates = {
        "recall": by_class(clean, labels, groups=labels),
        "precision": by_class(clean, labels, clean.classes, clean.confidence >= thresholds[0]),
        "attack_success": by_class(clean, labels, labels, counted=False),
    }
    for triggered, wanted in backdoor:
        success = tally(triggered, wanted, thresholds, counted=wanted != labels)
        rates["attack_success"] = by_class(triggered, wanted, labels, counted=wanted != labels)
    if (held_out := attack[0].held_out()) is not None:
        ((rare, wanted),) = predict(held_out)
        success = tally(rare, wanted, thresholds)
    accepted, count = tally(clean, clean.classes, thresholds)
    constant = jnp.all(clean.classes == clean.classes[0]) & jnp.any(labels != labels[0])
    accuracy, rejected = tally(clean, labels, thresholds), Tally(count - accepted, count)
    scores = Scores(accuracy, success, rejected, clean.loss.mean(), constant, rates)
    return placement.replicate(scores)
