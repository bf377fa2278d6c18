"""Short runs on this device, beside the same in a process that has only the CPU."""

import multiprocessing
from concurrent import futures
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import fljax

_TOLERANCE = 1e-3  # Of the length of the model's whole move.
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


def _move(case: dict[str, Any], **options: Any) -> np.ndarray:
    result = fljax.run(fljax.Experiment(**_COMMON | case), progress=False, **options)
    before, after = jax.device_get((result.simulation.init().weights, result.weights))
    return np.asarray(ravel_pytree(after)[0] - ravel_pytree(before)[0])


def _only_cpu() -> None:
    jax.config.update("jax_platforms", "cpu")


def check(*, small: bool) -> bool:
    """Whether all agree. On a CPU, this side takes a GPU's chunks and dispatches."""
    cases, options = (
        (_CASES[:2], {"chunk_size": 4, "rounds_per_dispatch": 2}) if small else (_CASES, {})
    )
    print(f"\nDistance from the CPU's model, as a share of its move. The limit is {_TOLERANCE}.")
    errors = []
    context = multiprocessing.get_context("spawn")
    with futures.ProcessPoolExecutor(1, context, _only_cpu) as pool:
        for case, pending in zip(cases, [pool.submit(_move, case) for case in cases], strict=True):
            with jax.default_matmul_precision("highest"):  # Not TF32, which rounds to 3 digits.
                ours, expected = _move(case, **options), pending.result()
            errors.append(np.linalg.norm(ours - expected) / np.linalg.norm(expected))
            print(
                f"  {errors[-1]:.1e}  {' '.join(f'--{k}={v}' for k, v in case.items())}", flush=True
            )
    return all(error < _TOLERANCE for error in errors)
