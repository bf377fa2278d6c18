"""ByzFL's and Flower's rules, and the bisection of Min-Max in PyTorch."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks import serving


def _import_byzfl() -> Any:
    serving.without_init("byzfl")
    return importlib.import_module("byzfl.aggregators")


def _import_flower() -> Any:
    serving.without_init("flwr", "server", "strategy")
    for only_for_annotations in ("flwr.common", "flwr.server.client_proxy"):
        sys.modules[only_for_annotations] = mock.Mock(NDArrays=list, NDArray=np.ndarray)
    return importlib.import_module("flwr.server.strategy.aggregate")


def bulyan(rows: Any, f: int) -> Any:
    results = [([row], 1) for row in rows.numpy()]
    return FLOWER.aggregate_bulyan(results, f, FLOWER.aggregate_krum, to_keep=0)[0]


def bisection(rows: Any, f: int, *, reduce: Any, choose: Any) -> Any:
    """The 23 trials of the released search, with "unit" as the perturbation."""
    mean = rows.mean(0)
    direction = -mean / mean.norm()
    distances = torch.stack([(rows - row).square_().sum(1) for row in rows])
    bound, scratch = choose(reduce(distances, 1)), torch.empty_like(rows)
    gamma, trial, step = 0.0, 50.0, 25.0
    for _ in range(23):
        torch.sub(rows, mean + trial * direction, out=scratch)
        if reduce(scratch.square_().sum(1), 0) <= bound:
            gamma, trial = trial, trial + step
        else:
            trial -= step
        step /= 2
    return mean + gamma * direction


BYZFL, FLOWER = _import_byzfl(), _import_flower()
_ATTACKS: Any = importlib.import_module("byzfl.attacks")
METHODS: dict[str, Callable[[Any, int], Any]] = {
    "fedavg": lambda rows, f: BYZFL.Average()(rows),
    "median": lambda rows, f: BYZFL.Median()(rows),
    "trimmed_mean": lambda rows, f: BYZFL.TrMean(f)(rows),
    "meamed": lambda rows, f: BYZFL.Meamed(f)(rows),
    "bulyan": bulyan,
    "krum": lambda rows, f: BYZFL.Krum(f)(rows),
    "multi_krum": lambda rows, f: BYZFL.MultiKrum(f)(rows),
    "rfa": lambda rows, f: BYZFL.GeometricMedian(nu=0.1, T=3)(rows),
    "nnm": lambda rows, f: BYZFL.NNM(f)(rows),
    "monna": lambda rows, f: BYZFL.MoNNA(f)(rows),
    "centered_clip": lambda rows, f: BYZFL.CenteredClipping(tau=10.0)(rows),
    "arc": lambda rows, f: BYZFL.ARC(f)(rows),
    "ipm": lambda rows, f: _ATTACKS.InnerProductManipulation(tau=2.0)(rows),
    "min_max": functools.partial(bisection, reduce=torch.amax, choose=torch.max),
    "min_sum": functools.partial(bisection, reduce=torch.sum, choose=torch.min),
}


def apply(job: Any, request: Any) -> Callable[[], Any]:
    """The work returns the result's first columns."""
    rows = torch.from_numpy(np.ascontiguousarray(job["rows"][:, : request["columns"]]))
    return lambda: METHODS[request["method"]](rows, request["f"])[..., :50].tolist()


if __name__ == "__main__":
    serving.serve({"apply": apply})
