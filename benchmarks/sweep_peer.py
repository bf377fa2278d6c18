"""Runs of a sweep with ByzFL's own clients, server, rules and attacks."""

import importlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import serving

sys.modules["torchvision"] = sys.modules["torchvision.models"] = mock.Mock()  # Never used here.
serving.without_init("byzfl")
BYZFL: Any = importlib.import_module("byzfl.fed_framework")

_SHARED = {
    "model_name": "cnn_mnist",
    "device": "cpu",
    "learning_rate": 0.05,
    "weight_decay": 5e-4,
    "milestones": [],
    "learning_rate_decay": 1.0,
    "optimizer_name": "SGD",
    "optimizer_params": {"momentum": 0.9},
}
_CLIENT = {
    "loss_name": "NLLLoss",
    "LabelFlipping": False,
    "nb_labels": 10,
    "momentum": 0.0,
    "store_per_client_metrics": False,
}


def _loader(images: Any, labels: Any, *, shuffle: bool) -> Any:
    inputs = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255
    return DataLoader(TensorDataset(inputs, torch.from_numpy(labels).long()), 64, shuffle=shuffle)


def run(job: Any, request: Any) -> Callable[[], float]:
    """The given rounds, each with its evaluation. The work returns the last accuracy."""
    images, labels, rows = job["images"], job["labels"], torch.from_numpy(job["rows"])
    shares = [share.numpy() for share in rows.split(job["sizes"].tolist())]
    loaders = [_loader(images[share], labels[share], shuffle=True) for share in shares]
    clients = [BYZFL.Client(_SHARED | _CLIENT | {"training_dataloader": x}) for x in loaders]
    rule = {"name": request["rule"], "parameters": {"f": request["f"]}}
    test = _loader(job["test_images"], job["test_labels"], shuffle=False)
    server = BYZFL.Server(
        _SHARED | {"aggregator_info": rule, "pre_agg_list": [], "test_loader": test}
    )
    for number, parameter in enumerate(server.model.parameters()):
        parameter.data.copy_(torch.from_numpy(job[f"parameter {number}"]))
    attack = BYZFL.ByzantineClient({"name": request["attack"], "f": request["f"], "parameters": {}})

    def train(number: int) -> Any:
        client = clients[number]
        client.set_model_state(server.get_dict_parameters())
        client.optimizer.state.clear()  # Momentum restarts on each visit.
        client.compute_model_update(len(loaders[number]))
        return client.get_flat_parameters()

    def work() -> float:
        for honest, attackers in request["rounds"]:
            start = server.get_flat_parameters()
            updates, own = ([train(n) - start for n in group] for group in (honest, attackers))
            updates += attack.apply_attack(own) if own else []
            server.set_parameters(start + server.aggregate(updates))
            with torch.no_grad():
                accuracy = server.compute_test_accuracy()
        return accuracy

    return work


if __name__ == "__main__":
    serving.serve({"run": run})
