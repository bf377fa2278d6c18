"""The rounds that matter on a GPU, and what their compiled programs cost."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import numpy as np

import fljax
from benchmarks.compiled import card, program
from benchmarks.populations import uneven_clients
from fljax.engine import forms, workload
from fljax.kernels.lanes import Lanes
from fljax.runtime import devices

_DRAWS = 50


class Case(NamedTuple):
    experiment: Callable[[], fljax.Experiment]
    runs: int = 1
    is_full: bool = True  # Whether it has enough clients for the limit on useful steps.
    most_written: float = np.inf  # For each lane and step, in the leanest form.


_ten_of = functools.partial(uneven_clients, "cnn", 100, 600, clients_per_round=10)
CASES = {
    "cnn": Case(lambda: uneven_clients("cnn", 100, 600), most_written=22e6),
    "resnet18": Case(lambda: uneven_clients("resnet18", 10, 500)),
    "lenet5": Case(
        lambda: uneven_clients("lenet5", 1000, 150, batch_size=10, aggregator="trimmed_mean(f=100)")
    ),
    "dba": Case(lambda: _ten_of(attack="dba", attackers=4), is_full=False),
    "table": Case(lambda: fljax.Experiment(attack="dba"), runs=32),
    "flip": Case(lambda: _ten_of(defense="flip(goals=pairs)"), is_full=False),
}


class Figures(NamedTuple):
    """Of one round on one card. The step is that of the role with the most work."""

    lanes: int
    kernels: int
    written: float  # For each lane and step.
    waits: float  # For each step.
    useful: float
    peak: int
    estimate: int
    seconds: float


def simulations(case: Case, cards: int) -> list[fljax.Simulation]:
    """Call it, and whatever uses them, inside `on_cards`."""
    experiment = case.experiment()
    dataset = fljax.data.load(experiment.data)
    return [
        fljax.Simulation(dataclasses.replace(experiment, seed=seed), devices=cards, dataset=dataset)
        for seed in range(case.runs)
    ]


def on_cards(count: int) -> AbstractContextManager[None]:
    return devices.as_if(card.devices(count), card.USABLE)


def memory(compiled: jax.stages.Compiled, runs: list[fljax.Simulation]) -> tuple[int, int]:
    """The compiler's peak, and fljax's estimate."""
    first, used = runs[0], compiled.memory_analysis()
    assert used is not None
    peak = used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes
    work = workload.measure(first.plan, first.dataset, first.client_sizes, 1)
    return peak - used.alias_size_in_bytes, work.peak(first.plan.placement, len(runs))


def measure(runs: list[fljax.Simulation], form: str) -> Figures:
    first = runs[0]
    first.convolutions, cards = form, len(first.plan.placement.devices)
    lanes = min(filter(None, (forms.in_form(x.plan, form).placement.lanes for x in runs)))
    compiled = first.lower(*runs[1:]).compile()
    (whole,) = [x for x in program.read(compiled.as_text() or "").loops if x.loops]
    steps = [x for x in whole.walk() if x.trips == lanes.block and x.kernels > 30]
    # FLIP's steps hold the inverter's, which are nearly all of its work.
    steps = [x for x in steps if not any(y in steps for y in list(x.walk())[1:])]
    roles = _roles(runs, lanes, cards)
    main = max(range(len(roles)), key=lambda role: roles[role][0] * roles[role][1])
    widths, lengths, real = map(np.array, zip(*roles, strict=True))
    waits = [1 / lanes.block + sum(y.trips is None for y in x.walk()) for x in steps]
    in_steps = zip(lengths, steps, waits, strict=True)
    seconds = sum(n * card.seconds(x.kernels, x.written, wait) for n, x, wait in in_steps)
    rest = [x for x in whole.walk() if x not in steps]
    seconds += sum((x.trips or 1) * card.seconds(x.kernels, x.written, not x.trips) for x in rest)
    step = (widths[main], steps[main].kernels, steps[main].written / widths[main], max(waits))
    return Figures(*step, real.sum() / (widths @ lengths), *memory(compiled, runs), seconds)


def _roles(runs: list[fljax.Simulation], lanes: Lanes, cards: int) -> list[tuple[int, ...]]:
    """For honest clients and any attackers: the lanes, their steps, and the real ones of all.

    They are means over drawn rounds, on a card that gets every so-manyth client by size.
    """
    plan, rng = runs[0].plan, np.random.default_rng(0)
    count, attackers = plan.setup.clients_per_round, runs[0].experiment.num_attackers

    def role(draw: Callable[[fljax.Simulation], np.ndarray], seats: int, epochs: int) -> tuple:
        seats, lengths, real = -(-seats // cards) if seats == count else seats, [], []
        for _ in range(_DRAWS):
            own = [np.sort(plan.recipe.batches(x.client_sizes[draw(x)]))[::-cards] for x in runs]
            real.append(epochs * sum(map(np.sum, own)))
            filled = [np.pad(x, (0, seats - len(x)), constant_values=1) for x in own]
            lengths.append(lanes.length(epochs * np.concatenate(filled)))
        return lanes.width(seats * len(runs)), np.mean(lengths), np.mean(real)

    def honest(run: fljax.Simulation) -> np.ndarray:
        others = np.setdiff1d(np.flatnonzero(run.client_sizes), run.split.attackers)
        return rng.permutation(others)[: count - attackers]

    roles = [role(honest, count, 1)]
    if attackers:
        seats = min(attackers, -(-count // cards))
        roles.append(role(lambda x: x.split.attackers, seats, plan.attack.passes(plan.recipe)))
    return roles
