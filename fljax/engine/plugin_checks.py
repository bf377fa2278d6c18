"""Names the mistakes of a user's plug-in while the round is traced, before JAX stumbles on them."""

from typing import Any

import jax
import jax.numpy as jnp

from fljax.aggregators import Aggregate
from fljax.engine.plan import Plan
from fljax.engine.state import State
from fljax.values import require


def require_aggregate(plan: Plan, result: Any) -> None:
    """Checks what a rule's `apply` returned."""
    name, width = type(plan.aggregator).__name__, plan.setup.num_params
    require(
        isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Aggregate),
        f"{name}.apply must return an Aggregate and its state, as in `return updates.mean(), "
        "state`. For a vector of your own, write `updates.mean()._replace(params=vector)`.",
    )
    shape = jnp.shape(result[0].params)
    require(shape == (width,), f"The aggregate of {name} has the shape {shape}, not {(width,)}.")
    rows = (plan.setup.clients_per_round,)
    shape = rows if result[0].score is None else jnp.shape(result[0].score)
    require(shape == rows, f"The score of {name} has the shape {shape}, not {rows}.")


def require_steady(plan: Plan, before: State, after: State) -> None:
    """A state that changes shape would compile again, and its checkpoint would not load."""
    for kind in ("attack", "aggregator", "defense", "algorithm"):
        old, new = (jax.tree.leaves(getattr(state, kind)) for state in (before, after))
        old, new = ([jnp.shape(leaf) for leaf in leaves] for leaves in (old, new))
        require(
            old == new,
            f"The state of {type(getattr(plan, kind)).__name__} starts with the shapes {old}, but "
            f"a round gives it {new}. Start it with those.",
        )
