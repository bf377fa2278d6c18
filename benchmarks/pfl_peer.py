"""The same rounds in pfl's simulator."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel
from torch.nn import functional

from benchmarks import serving, torch_peer


def train(job: Any, request: Any) -> Callable[[], float]:
    """As `torch_peer.train`, but the work returns the norm of the change over all rounds."""
    network = torch_peer.network(job, request)
    images, labels, shares, layout = torch_peer.tensors(job, request)
    network.loss = lambda x, y: functional.cross_entropy(network(x.to(memory_format=layout)), y)
    network.metrics = lambda x, y: {}
    sgd = functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4, foreach=True)
    model = PyTorchModel(network, sgd, torch.optim.SGD(network.parameters(), 1.0))

    def visit(client: int) -> Any:
        rows = shares[client][torch.randperm(len(shares[client]))]
        return Dataset((images[rows], labels[rows]))

    rounds, size = request["rounds"], request["batch_size"]
    clients = FederatedDataset(visit, itertools.cycle(itertools.chain(*rounds)).__next__)
    schedule = NNAlgorithmParams(len(rounds), 10**9, len(rounds[0]), 0)
    local = NNTrainHyperParams(local_batch_size=size, local_num_epochs=1, local_learning_rate=0.05)

    def work() -> float:
        start = torch.nn.utils.parameters_to_vector(p.contiguous() for p in network.parameters())
        backend = SimulatedBackend(clients, None)
        FederatedAveraging().run(
            schedule, backend, model, local, NNEvalHyperParams(size), send_metrics_to_platform=False
        )
        end = torch.nn.utils.parameters_to_vector(p.contiguous() for p in network.parameters())
        return float((end - start).detach().norm())

    return work


if __name__ == "__main__":
    serving.serve({"train": train})
