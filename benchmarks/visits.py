"""Rounds of FLIP, beside PyTorch's inverter alone on the same numbers of images and steps."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fljax
from benchmarks import common
from fljax.data import as_inputs
from fljax.defenses import FLIP
from fljax.defenses.flip_coach import FlipCoach
from fljax.defenses.hardening import MAX_BATCHES
from fljax.inversion import NeuralCleanse


class _CountingCoach(FlipCoach):
    """Its memory gains the images and the steps of each batch's inversion."""

    def arrive(self) -> Any:
        return super().arrive(), jnp.zeros((MAX_BATCHES, 2), int)

    def assign(self, key: jax.Array, number: Any, batch: Any, memory: Any) -> Any:
        task, inner = super().assign(key, number, batch, memory[0])
        size = jnp.stack([task.goals.members.sum(), self.hardening.steps_of(task)])
        return task, (inner, memory[1].at[number].set(size))

    def review(self, task: Any, outcome: Any, memory: Any) -> Any:
        return super().review(task, outcome, memory[0]), memory[1]

    def leave(self, memory: Any) -> Any:
        return super().leave(memory[0]), memory[1]


class _CountingFLIP(FLIP):
    _coach = _CountingCoach

    def init_client(self, setup: Any) -> Any:
        return super().init_client(setup), jnp.zeros((MAX_BATCHES, 2), int)

    def inverted(self, state: Any, clients: Any) -> Any:
        return super().inverted(state, clients[0])

    def train(self, client: Any) -> Any:
        return super().train(dataclasses.replace(client, state=client.state[0]))


class Timing(NamedTuple):
    """Of one round."""

    image_steps: int
    ours: float
    theirs: float  # Scaled up to all the steps.


def counting(trained: fljax.Result, clients: int, budget: float) -> fljax.Simulation:
    """FLIP with Fashion-MNIST's constants, whose clients note what `tasks_of` returns."""
    # Without an attack, the attackers are honest clients that are drawn in every round.
    return fljax.Simulation(
        dataclasses.replace(
            trained.simulation.experiment,
            init_from=trained,
            defense=_CountingFLIP(goals="pairs", constants="fashion_mnist", budget=budget),
            clients_per_round=clients,
            attackers=clients,
            server_lr=0.1,
        ),
        rounds_per_dispatch=1,
    )


def tasks_of(state: Any, metrics: Any) -> np.ndarray:
    """The images and the steps of each inversion in that round, `[clients, batches, 2]`."""
    return np.asarray(state.clients[1])[metrics["clients"]["client"]]


def time_rounds(
    peer: common.Peer, trained: fljax.Result, clients: int, peer_share: float, budget: float = 1.0
) -> Iterator[Timing]:
    """A round of first visits and then one of second visits."""
    simulation = counting(trained, clients, budget)
    state, model = simulation.init(), simulation.plan.model
    start = NeuralCleanse().start(jax.random.key(0), 1, model.input_shape)
    images = as_inputs(simulation.dataset.test.inputs[:128])
    for _ in range(2):
        peer.load(model, state.params, images=images, masks=start.mask, patterns=start.pattern)
        state, metrics = simulation.step(state)
        tasks = tasks_of(state, metrics).reshape(-1, 2)
        tasks = tasks[tasks.all(axis=1)]
        layout = min(
            common.LAYOUTS, key=lambda name: _peer_seconds(peer, name, tasks, peer_share / 5)
        )
        theirs = _peer_seconds(peer, layout, tasks, peer_share)
        yield Timing(int(tasks.prod(axis=1).sum()), metrics["seconds"], theirs)


def _peer_seconds(peer: common.Peer, layout: str, tasks: np.ndarray, share: float) -> float:
    fewer = np.maximum(np.round(tasks * [1, share]).astype(int), 1)
    answer = peer.ask("invert_each", layout=layout, tasks=fewer.tolist())
    return answer["seconds"] * tasks.prod(axis=1).sum() / fewer.prod(axis=1).sum()
