"""What a defended round costs in the standard setting, beside its control's and FLIP's."""

import itertools
from collections.abc import Sequence

import numpy as np
from absl import app, flags

import fljax
from benchmarks import machine
from fljax.defenses import AllTargets
from fljax.study.presets import PRESETS, Fields

DATA = flags.DEFINE_string("data", "mnist", "MNIST, by name or as a folder.")
SEEDS = flags.DEFINE_integer("seeds", 3, "From 0. The attackers' sizes differ.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 8, "For each seed. FLIP gets one, once.", lower_bound=1)

_CONTROL: Fields = {"local_epochs": AllTargets.effort}
_OURS: Fields = {"defense": "all_targets"}


def mean_seconds(setting: Fields, rows: Sequence[Fields], rounds: int) -> np.ndarray:
    """Of a round with each row's fields. They take turns, on the same clients."""
    fields: Fields = {"data": DATA.value, "eval_every": 10**6}
    fields = PRESETS["standard"] | fields | setting
    simulations = [fljax.Simulation(fljax.Experiment(**fields | row)) for row in rows]
    weights = simulations[0].init().weights
    states = [simulation.start(weights) for simulation in simulations]
    totals = np.zeros(len(rows))
    for _ in range(rounds):
        for number, simulation in enumerate(simulations):
            states[number], metrics = simulation.step(states[number])
            totals[number] += metrics["seconds"]
    return totals / rounds


def main(_: Sequence[str]) -> None:
    fljax.keep_compiled_programs()
    for seed, attack in itertools.product(range(SEEDS.value), ("dba", "none")):
        setting: Fields = {"seed": seed, "attack": attack}
        control, ours = mean_seconds(setting, [_CONTROL, _OURS], ROUNDS.value)
        times = f"control {control:.3f} s, all_targets {ours:.3f} s"
        print(f"Seed {seed}, attack {attack}: {times}, {ours / control:.2f}×")
    ours, flip = mean_seconds({}, [_OURS, {"defense": "flip(goals=pairs)"}], 1)
    print(f"Round 1: flip {flip:.1f} s, all_targets {ours:.3f} s, {ours / flip:.1%}")
    print(machine.describe())


if __name__ == "__main__":
    app.run(main)
