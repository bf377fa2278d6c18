"""Rounds of any size, with no data but the embedded digits."""

from typing import Any

import numpy as np

import fljax


def uneven_clients(model: str, clients: int, each: int, **fields: Any) -> fljax.Experiment:
    """All take part, with copies of the digits; for `resnet18`, in CIFAR-10's shape."""
    digits, arrays = fljax.data.load("mnist_5k"), []
    for samples, count in ((digits.train, clients * each), (digits.test, 200)):
        rows = np.random.default_rng(0).integers(len(samples.labels), size=count)
        images, labels = samples.take(rows)
        if model == "resnet18":
            images = np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, axis=-1)
        arrays += [images, labels]
    own: Any = {"clients_per_round": clients, "attackers": 0, "rounds": 4, "eval_every": 4}
    return fljax.Experiment(data=tuple(arrays), model=model, clients=clients, **own | fields)
