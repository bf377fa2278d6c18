"""Short runs on this device, beside the same in a process that has only the CPU."""

import multiprocessing
from concurrent import futures
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import fljax
from benchmarks import common, rounds
from benchmarks.populations import uneven_clients

_TOLERANCE = 1e-3  # Of the length of the model's whole move.
_TF32_ERROR = 1e-2
_COMMON: dict[str, Any] = {
    "clients": 40,
    "clients_per_round": 9,
    "attackers": 2,
    "rounds": 3,
    "client_lr": 0.01,
}
# Between them they use every kernel. Inversions are short, as rounding soon sends them apart.
_CASES: list[dict[str, Any]] = [
    {"model": "logistic", "attack": "dba(epochs=1)", "defense": "all_targets(steps=2)"},
    {"model": "logistic", "attack": "oblivion", "aggregator": "bulyan"},
    {"model": "cnn", "attack": "min_sum", "aggregator": "chain(nnm, dnc)"},
    {"model": "lenet5", "attack": "neurotoxin(epochs=1)", "aggregator": "flame"},
    {"model": "resnet18", "rounds": 1, "partition": "iid", "clients": 200, "batch_size": 32},
]


def _move(case: dict[str, Any], form: str | None = None, **options: Any) -> np.ndarray:
    with jax.default_matmul_precision("highest"):  # Not TF32, which rounds to 3 digits.
        simulation = fljax.Simulation(fljax.Experiment(**_COMMON | case), devices=1, **options)
        simulation.convolutions = form
        state = simulation.init()
        before = np.asarray(ravel_pytree(state.weights)[0])
        while left := simulation.experiment.rounds - int(state.round):
            state, _ = simulation.steps(state, left)
    return np.asarray(ravel_pytree(state.weights)[0]) - before


def _only_cpu() -> None:
    jax.config.update("jax_platforms", "cpu")


def check(peer: common.Peer, *, small: bool) -> bool:
    """Whether all agree, and PyTorch does the same work. A CPU takes a GPU's chunks here."""
    cases, options = (
        (_CASES[:1], {"chunk_size": 4, "rounds_per_dispatch": 2}) if small else (_CASES, {})
    )
    print(f"\nDistance from the CPU's model, as a share of its move. The limit is {_TOLERANCE}.")
    errors, context = [], multiprocessing.get_context("spawn")
    with (
        futures.ProcessPoolExecutor(len(cases), context, _only_cpu) as cpus,
        futures.ThreadPoolExecutor() as threads,
    ):
        started = []
        for case in cases:
            expected = cpus.submit(_move, case)
            for form in [None] if case["model"] == "logistic" else ["grouped", "products"]:
                started.append((case, form, threads.submit(_move, case, form, **options), expected))
        for model in ["logistic"] if small else ["cnn", "lenet5", "resnet18"]:
            rounds.check_same_work(peer, uneven_clients(model, 3, 60), _TF32_ERROR)
        for case, form, ours, expected in started:
            distance = np.linalg.norm(ours.result() - expected.result())
            errors.append(distance / np.linalg.norm(expected.result()))
            flags = " ".join(f"--{k}={v}" for k, v in case.items())
            print(f"  {errors[-1]:.1e}  {form or '':<9}{flags}", flush=True)
    return all(error < _TOLERANCE for error in errors)
