"""Rules built on the weighted mean."""

from typing import Any

import jax

from fljax.aggregators.base import Aggregate, Aggregator, Updates


class FedAvg(Aggregator, name="fedavg"):
    """The weighted mean of the updates (McMahan et al., 2017)."""

    def apply(self, key: jax.Array, state: Any, updates: Updates) -> tuple[Aggregate, Any]:
        return updates.mean(), state
