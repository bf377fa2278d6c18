"""Trigger inversion on the path that the defences' servers use, beside PyTorch."""

import itertools
import resource
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import fljax
from benchmarks import common
from fljax.data import Samples, as_inputs
from fljax.defenses import Server
from fljax.inversion import Goals, Inverter, NeuralCleanse, Search

CASES = flags.DEFINE_list("cases", "10x16,10x150,2x16,1x16", "Triggers × images for each.")
_IMAGE_STEPS = 20_000  # In one timing.


def compare(peer: common.Peer, trained: fljax.Result, triggers: int, count: int) -> None:
    assert trained.state is not None
    plan, weights = trained.simulation.plan, trained.state.weights
    images = as_inputs(
        np.random.default_rng(0).permutation(trained.simulation.dataset.test.inputs)[:count]
    )
    goals = Goals(
        jnp.ones((triggers, count), bool), jnp.arange(triggers), jnp.zeros(triggers, bool)
    )
    method = NeuralCleanse()
    start = Search.at(method.start(jax.random.key(0), triggers, plan.model.input_shape), 1e-3)
    steps = max(20, _IMAGE_STEPS // (triggers * count))

    def invert(weights: Any, images: Any, goals: Goals, start: Search, steps: Any) -> jax.Array:
        server = Server(plan.model, weights, Samples(images, None), plan.placement.split)
        _, search = server.invert(jax.random.key(1), method, Inverter(steps), goals, start)
        return search.trigger.size.sum()

    started = time.perf_counter()
    program = jax.jit(invert).lower(weights, images, goals, start, steps).compile()
    compiling = time.perf_counter() - started

    # PyTorch gets its best of both layouts, with the triggers one by one or in one batch.
    peer.load(
        plan.model,
        weights.params,
        images=images,
        masks=start.trigger.mask,
        patterns=start.trigger.pattern,
    )
    ways = list(itertools.product(common.LAYOUTS, {1, triggers}))
    for layout, together in ways:
        answer = peer.ask("invert", layout=layout, together=together, steps=3)
        np.testing.assert_allclose(
            answer["check"], program(weights, images, goals, start, 3), rtol=2e-3
        )

    ours, theirs = [], defaultdict(list)
    for _ in range(common.REPEATS.value):
        started = time.perf_counter()
        program(weights, images, goals, start, steps).block_until_ready()
        ours.append(time.perf_counter() - started)
        for layout, together in ways:
            answer = peer.ask("invert", layout=layout, together=together, steps=steps)
            theirs[layout, together].append(answer["seconds"])
    unit = 1e6 / (steps * triggers * count)
    fast, slow = unit * statistics.median(ours), unit * min(map(statistics.median, theirs.values()))
    print(
        f"  {triggers:3} triggers × {count:3} images: fljax {fast:5.1f}, PyTorch {slow:5.1f}, "
        f"{slow / fast:.2f}×; compiled in {compiling:.1f} s"
    )


def main(_: Sequence[str]) -> None:
    trained = fljax.run(fljax.Experiment(), progress=False)
    print("Inversion, in µs per image and step:")
    with common.start_peer() as peer:
        for case in CASES.value:
            compare(peer, trained, *map(int, case.split("x")))
        print(common.describe(peer, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))


if __name__ == "__main__":
    app.run(main)
