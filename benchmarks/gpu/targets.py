"""The work that has a target on a GPU, beside PyTorch on the same device."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import fljax
from benchmarks import common, rounds, visits
from benchmarks.populations import uneven_clients
from fljax.engine import forms

# The model, the clients of a round, and the target.
_ROWS = [("cnn", 100, 20), ("cnn", 1000, 20), ("lenet5", 100, 20), ("lenet5", 1000, 20)]
_ROWS += [("resnet18", 10, 2), ("resnet18", 100, 2)]
_PEER_CLIENTS = 20  # PyTorch takes them one by one, so its time for more is in proportion.


def _report(name: str, ours: float, theirs: float, target: int | None) -> None:
    verdict = "met" if theirs >= (target or 0) * ours else "MISSED"
    figures = f"fljax {ours:.3f} s, PyTorch {theirs:.3f} s, {theirs / ours:.1f}×"
    print(f"  {name}: {figures}" + f"; {target}× is {verdict}" * bool(target), flush=True)


def _peer_step(peer: common.Peer, simulation: fljax.Simulation, params: Any) -> float:
    """PyTorch's seconds for a local step of these clients."""
    rounds.hand_over(peer, simulation, params)
    size, sizes = simulation.experiment.batch_size, simulation.client_sizes
    some = np.flatnonzero(sizes)[:_PEER_CLIENTS]
    request: Any = {"rounds": [some.tolist()], "batch_size": size, "warm_up": True}
    theirs = min(peer.ask("train", layout=name, **request)["seconds"] for name in common.LAYOUTS)
    return theirs / np.ceil(sizes[some] / size).sum()


def time_rounds(peer: common.Peer, small: bool) -> None:
    rows, each = ([("logistic", 6, 0)], 100) if small else (_ROWS, 600)
    runs = [fljax.Simulation(uneven_clients(*row[:2], each), devices=1) for row in rows]
    print("\nMilliseconds for a block of steps in each form of the convolutions:")
    for (model, clients, _), run in zip(rows, runs, strict=True):
        if forms.candidates(run.plan):
            seconds = forms.trial(run.plan, 1).seconds()
            run.convolutions = min(seconds, key=seconds.__getitem__)
            times = ", ".join(f"{name} {1000 * x:.1f}" for name, x in seconds.items())
            print(f"  {model}, {clients} clients: {times}", flush=True)
    with ThreadPoolExecutor() as pool:  # The first rounds compile side by side.
        states = list(pool.map(lambda run: run.step(run.init())[0], runs))
    print("A round:")
    for (model, clients, target), run, state in zip(rows, runs, states, strict=True):
        ours = np.mean([row["seconds"] for row in run.steps(state, 2)[1]])
        steps = run.plan.recipe.batches(run.client_sizes).sum()
        theirs = steps * _peer_step(peer, run, state.params)
        _report(f"{model}, {clients} clients", float(ours), theirs, target)


def time_table(peer: common.Peer, small: bool) -> None:
    """Default runs under DBA. PyTorch only trains: it neither poisons nor evaluates."""
    model, length, seeds = ("logistic", 2, 2) if small else ("cnn", 30, 32)
    experiment, played = fljax.Experiment(attack="dba", model=model, rounds=length), []
    started = time.perf_counter()
    fljax.sweep(
        experiment,
        seeds=seeds,
        runs_at_once=seeds if small else None,
        progress=False,
        callback=lambda place, row: played.append((place["seed"], row)),
    )
    whole, steps = time.perf_counter() - started, 0
    runs = [fljax.Simulation(dataclasses.replace(experiment, seed=seed)) for seed in range(seeds)]
    plan = runs[0].plan
    for seed, row in played:
        batches = plan.recipe.batches(runs[seed].client_sizes[row["clients"]["client"]])
        steps += batches @ np.where(row["clients"]["attacker"], plan.attack.passes(plan.recipe), 1)
    theirs = steps * _peer_step(peer, runs[0], runs[0].init().params)
    print(f"\nA table of {seeds} runs of {experiment.rounds} rounds:")
    _report("its rounds", sum(row["seconds"] for _, row in played), theirs, None if small else 50)
    _report("with compilation, evaluation and files", whole, theirs, None)


def time_flip(peer: common.Peer, small: bool) -> None:
    model, each, clients, budget = ("logistic", 100, 2, 0.02) if small else ("cnn", 600, 10, 1.0)
    clean = uneven_clients(model, 10, each, rounds=30, eval_every=30)
    flip = visits.time_rounds(peer, fljax.run(clean, progress=False), clients, 0.05, budget)
    print("\nA round of FLIP:")
    for kind, (_, ours, theirs) in zip(("first", "second"), flip, strict=True):
        _report(f"{clients} {kind} visits", ours, theirs, None if small else 20)


PARTS = {"rounds": time_rounds, "table": time_table, "flip": time_flip}
