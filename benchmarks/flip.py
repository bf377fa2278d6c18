"""Whole FLIP visits at the full budget, beside PyTorch's inverter alone on the same image-steps."""

import dataclasses
import resource
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from absl import app, flags

import fljax
from benchmarks import common
from fljax.data import as_inputs
from fljax.defenses import FLIP
from fljax.defenses.flip_coach import FlipCoach
from fljax.defenses.hardening import Hardening, Outcome, Task
from fljax.inversion import NeuralCleanse
from fljax.training import Client

DATA = flags.DEFINE_string("data", "fashion_mnist", "Fashion-MNIST, by name or as a folder.")
VISITS = flags.DEFINE_integer("visits", 10, "Clients, each of which visits twice.", lower_bound=1)
SHARE = flags.DEFINE_float("peer_share", 1.0, "Of the steps that PyTorch runs; its time is scaled.")

_tasks: list[tuple[int, int]] = []  # The images and the steps of each inversion.


class _CountingCoach(FlipCoach):
    def review(self, task: Task, outcome: Outcome, memory: Any) -> Any:
        size = (task.goals.members.sum(), task.steps)
        jax.debug.callback(lambda images, steps: _tasks.append((int(images), int(steps))), *size)
        return super().review(task, outcome, memory)


class _CountingFLIP(FLIP):
    def train(self, client: Client) -> Any:
        hardening = Hardening.of(self)
        coach = _CountingCoach(client, hardening, self)
        weights, memory = hardening.visit(client, coach, coach.arrive())
        return weights, coach.leave(memory)


def main(_: Sequence[str]) -> None:
    trained = fljax.run(
        fljax.Experiment(data=DATA.value, clients=100, eval_every=30), progress=False
    )
    # Without an attack, the attackers are honest clients that are drawn in every round.
    simulation = fljax.Simulation(
        dataclasses.replace(
            trained.simulation.experiment,
            init_from=trained,
            defense=_CountingFLIP(constants="fashion_mnist"),
            clients_per_round=VISITS.value,
            attackers=VISITS.value,
            server_lr=0.1,
        )
    )
    state, model = simulation.init(), simulation.plan.model
    start = NeuralCleanse().start(jax.random.key(0), 1, model.input_shape)
    images = as_inputs(simulation.dataset.test.inputs[:128])
    with common.start_peer() as peer:
        for kind in ("First", "Second"):
            peer.load(model, state.params, images=images, masks=start.mask, patterns=start.pattern)
            _tasks.clear()
            started = time.perf_counter()
            state, metrics = simulation.step(state)
            waited = time.perf_counter() - started - metrics["seconds"]
            jax.effects_barrier()
            work = sum(images * steps for images, steps in _tasks)

            def seconds(layout: str, share: float) -> float:
                tasks = [(count, max(round(share * steps), 1)) for count, steps in _tasks if count]
                answer = peer.ask("invert_each", layout=layout, tasks=tasks)
                return answer["seconds"] * work / np.prod(tasks, axis=1).sum()  # noqa: B023

            layout = min(common.LAYOUTS, key=lambda layout: seconds(layout, 0.02))
            ours, theirs = metrics["seconds"], seconds(layout, SHARE.value)
            print(
                f"{kind} visits, {work // VISITS.value:,} image-steps each: fljax "
                f"{ours / VISITS.value:.2f} s, PyTorch ({layout}) {theirs / VISITS.value:.2f} s, "
                f"{theirs / ours:.2f}×; compiled in {waited:.1f} s",
                flush=True,
            )
        print(common.describe(peer, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))


if __name__ == "__main__":
    app.run(main)
