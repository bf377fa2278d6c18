"""Several defences as one."""

import dataclasses
import functools
from typing import Any, Self

import jax

from fljax.components import Compound, Setup, numbers_of_each, short_name
from fljax.defenses.base import Defense
from fljax.inversion import Inversion
from fljax.models import Weights
from fljax.server import Server
from fljax.training import Client, Recipe
from fljax.training.client import stage_key
from fljax.values import require


class Chain(Compound, Defense, name="chain"):
    """Several defences at once, as in chain(mixup, all_targets). Each hook runs in their order.

    Each has its own state and message. Clients train once, under the hooks of all.
    """

    stages: tuple[Defense, ...]

    @property
    def has_own_loop(self) -> bool:
        return any(stage.has_own_loop for stage in self.stages)

    def suited_to(self, setup: Setup) -> Self:
        return dataclasses.replace(self, stages=tuple(x.suited_to(setup) for x in self.stages))

    def check(self, setup: Setup) -> None:
        require(self.stages, "chain needs defences, as in chain(mixup, all_targets).")
        loops = [short_name(stage) for stage in self.stages if stage.has_own_loop]
        require(
            len(loops) < 2,
            f"{' and '.join(loops)} each replace the clients' training, so a chain can hold only "
            "one of them.",
        )
        for stage in self.stages:
            stage.check(setup)

    def init_server(self, key: jax.Array, server: Server) -> Any:
        return tuple(x.init_server(stage_key(key, i), server) for i, x in enumerate(self.stages))

    def init_client(self, setup: Setup) -> Any:
        return tuple(stage.init_client(setup) for stage in self.stages)

    def message(self, key: jax.Array, state: Any) -> Any:
        return tuple(x.message(stage_key(key, i), state[i]) for i, x in enumerate(self.stages))

    def passes(self, recipe: Recipe) -> Any:
        for _, stage in self._in_training:
            recipe = dataclasses.replace(recipe, epochs=stage.passes(recipe))
        return recipe.epochs

    def train(self, client: Client) -> tuple[Weights, Any]:
        """Each stage's `train` runs, and its `super().train` is the next one's."""
        order, states, reached = self._in_training, list(client.state), []

        def visit(place: int, given: Client) -> Weights:
            reached.append(place)
            if place == len(order):
                return client.proceed(given)
            index, stage = order[place]
            own: dict[str, Any] = {"message": client.message[index], "state": client.state[index]}
            proceed = functools.partial(visit, place + 1)
            weights, states[index] = stage.train(dataclasses.replace(given, proceed=proceed, **own))
            return weights

        weights = visit(0, client)
        if len(order) not in reached:
            last = order[reached[-1]][1]
            require(
                last.has_own_loop or len(order) == 1,
                f"{type(last).__name__}.train does not call super().train, so the chain's other "
                "defences would be ignored. Call it, or apply client.hooks and set has_own_loop.",
            )
        return weights, tuple(states)

    def after_round(self, key: jax.Array, state: Any, server: Server) -> Any:
        return tuple(
            stage.after_round(stage_key(key, i), state[i], server)
            for i, stage in enumerate(self.stages)
        )

    def repair(self, key: jax.Array, state: Any, server: Server) -> tuple[Weights, Any]:
        states = list(state)
        for index, stage in enumerate(self.stages):
            weights, states[index] = stage.repair(stage_key(key, index), state[index], server)
            server = dataclasses.replace(server, weights=weights)
        return server.weights, tuple(states)

    def inverted(self, state: Any, clients: Any) -> Inversion | None:
        found = (stage.inverted(state[i], clients[i]) for i, stage in enumerate(self.stages))
        return next((triggers for triggers in found if triggers is not None), None)

    def numbers(self, state: Any) -> dict[str, Any]:
        return {k: v for logged in numbers_of_each(self.stages, state) for k, v in logged.items()}

    @property
    def _in_training(self) -> list[tuple[int, Defense]]:
        """The stages that change it, with their places. One with its own loop comes last."""
        stages = [pair for pair in enumerate(self.stages) if pair[1].changes_training]
        return sorted(stages, key=lambda pair: pair[1].has_own_loop)


def chain(*stages: Any) -> Chain:
    """Builds a `Chain` from objects or spellings."""
    return Chain.resolve(Chain(stages))
