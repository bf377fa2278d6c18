"""The rounds that have a target on a GPU, beside PyTorch on the same device."""

import dataclasses
from typing import Any

import numpy as np

import fljax
from benchmarks import common, rounds, visits
from benchmarks.populations import uneven_clients

# The model, the clients of a round, and the target.
_ROWS = [("cnn", 100, 20), ("cnn", 1000, 20), ("lenet5", 100, 20), ("lenet5", 1000, 20)]
_ROWS += [("resnet18", 10, 2), ("resnet18", 100, 2)]
_SMALL_ROWS = [("lenet5", 6, 20)]
_PEER_CLIENTS = 20  # PyTorch takes them one by one, so its time for more is in proportion.
_TF32_ERROR = 1e-2


def _time_round(peer: common.Peer, experiment: fljax.Experiment) -> tuple[float, float]:
    result = fljax.run(experiment, progress=False)
    rounds.hand_over(peer, result.simulation, result.params)
    batches = np.ceil(result.simulation.client_sizes / experiment.batch_size)
    some = list(range(min(experiment.clients, _PEER_CLIENTS)))
    request: Any = {"rounds": [some], "batch_size": experiment.batch_size, "warm_up": True}
    theirs = min(peer.ask("train", layout=name, **request)["seconds"] for name in common.LAYOUTS)
    return result.metrics["seconds"][1:].mean(), theirs * batches.sum() / batches[some].sum()


def time_all(peer: common.Peer, *, small: bool) -> None:
    def report(name: str, ours: float, theirs: float, target: int) -> None:
        verdict = (
            ""
            if small
            else f"; the target of {target}× is {'met' if theirs >= target * ours else 'MISSED'}"
        )
        print(
            f"  {name}: fljax {ours:.3f} s, PyTorch {theirs:.3f} s, {theirs / ours:.1f}×{verdict}",
            flush=True,
        )

    print(
        f"\nA round. PyTorch trains {_PEER_CLIENTS} clients at most, or a part of FLIP's steps; "
        "its time is scaled up."
    )
    rows, each = (_SMALL_ROWS, 100) if small else (_ROWS, 600)
    for model in dict.fromkeys(row[0] for row in rows):
        rounds.check_same_work(peer, uneven_clients(model, 3, 60), _TF32_ERROR)
    for model, clients, target in rows:
        timings = _time_round(peer, uneven_clients(model, clients, each))
        report(f"{model}, {clients} clients", *timings, target)

    clients, budget = (2, 0.02) if small else (10, 1.0)
    clean = dataclasses.replace(uneven_clients(rows[0][0], 10, each), rounds=30, eval_every=30)
    flip = visits.time_rounds(peer, fljax.run(clean, progress=False), clients, 0.05, budget)
    for kind, (_, ours, theirs) in zip(("first", "second"), flip, strict=True):
        report(f"FLIP, {clients} {kind} visits", ours, theirs, 20)
