"""The protocol of a defence."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax

from fljax.components import Setup
from fljax.data import Samples
from fljax.inversion import Goals, Inversion, Inverter, Method, Search
from fljax.models import Model, Weights
from fljax.training import Trainer
from fljax.values import require


@dataclasses.dataclass(frozen=True)
class Server:
    """All that a defence sees on the server: never a single update, nor anything of the attack."""

    model: Model
    weights: Weights  # The global model.
    root: Samples  # A few clean samples of each class, which no client holds.
    split: Callable[..., Any]  # `Placement.split`, which divides rows among the devices.

    def predict(self, inputs: jax.Array) -> jax.Array:
        """The global model's logits."""
        return self.model.logits(self.weights, inputs)

    def invert(
        self, key: jax.Array, method: Method, inverter: Inverter, goals: Goals, start: Search
    ) -> tuple[Inversion, Search]:
        """Inverts triggers on the root set, with the goals divided among the devices."""

        def invert_share(shared: Any, share: Any) -> tuple[Inversion, Search]:
            (method, findings, inverter, weights, images), (keys, goals, start) = shared, share
            objective = method.objective(self.model, weights, findings)
            return inverter.invert(keys, objective, images, goals, start)

        findings = method.examine(key, self.model, self.weights, self.root)
        rows = (jax.random.split(key, len(goals.targets)), goals, start)
        shared = (method, findings, inverter, self.weights, self.root.inputs)
        return self.split(invert_share, shared, rows)


class Defense(Trainer, kind="defense"):
    """A defence. The hooks of `Trainer` run on honest clients, and get a `Client`."""

    def suited_to(self, setup: Setup) -> Self:
        """Fills in the settings that depend on the inputs' shape or the population."""
        return self

    def init_server(self, key: jax.Array, server: Server) -> Any:
        """The server's state before the first round, after pre-training."""
        return self._first_numbers()

    def init_client(self, setup: Setup) -> Any:
        """Each client's state before its first visit."""
        return ()

    def message(self, key: jax.Array, state: Any) -> Any:
        """What the server sends to every sampled client, attackers included."""
        return state

    def after_round(self, key: jax.Array, state: Any, server: Server) -> Any:
        """Returns the server's new state, given the new global model."""
        return state

    def repair(self, key: jax.Array, state: Any, server: Server) -> tuple[Weights, Any]:
        """Returns the model that is evaluated and sent out next, and the server's new state."""
        return server.weights, state

    def inverted(self, state: Any, clients: Any) -> Inversion | None:
        """A trigger for each class, for the report, from the server's state or all clients'."""
        return None


class NoDefense(Defense, name="none"):
    """Honest clients train as usual."""


def check_can_invert(setup: Setup, name: str) -> None:
    """Refuses data on which the server cannot invert triggers."""
    setup.require_images(name)
    require(
        setup.root_size >= setup.num_classes,
        f"{name} needs a root set, for which the data must have 5 training samples a class.",
    )
