"""Inversion towards every class in a few dozen steps, where Neural Cleanse takes hundreds."""

from typing import Any

import jax

from fljax.inversion import Inverter, Method, Search
from fljax.models import Model

# For a client: the steps, the images of each, and the share of them on which a trigger must work.
QUICK_STEPS, QUICK_IMAGES, QUICK_SUCCESS = 40, 8, 0.7


def quick_inverter(steps: Any, min_success: Any, images: int) -> Inverter:
    """It takes `images` for each trigger and step."""
    return Inverter(steps, min_success, patience=3, noise=0, limit=4, batch_size=images, lr=0.3)


def fresh_search(
    key: jax.Array, method: Method, model: Model, cost: float, count: int = 0
) -> Search:
    """So many triggers, or one for each class."""
    free, costs = Search.at(method.start(key, count or model.num_classes, model.input_shape), cost)
    # A bright start wakes the units that a backdoor uses; a faint one gives them no gradient.
    return Search(free._replace(pattern=free.pattern + 1), costs)
