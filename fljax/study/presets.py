"""Named settings. A preset supplies defaults that other flags override."""

from typing import Any

Fields = dict[str, Any]

# The configuration files of DBA and FLIP. Lin et al. give no settings, so they get the same.
# Their attackers hold about the mean number of samples. On seed 100, these rounds of pre-training
# give the accuracy of FLIP's released checkpoints: 97.3 % on MNIST, about 81 % on Fashion-MNIST.
_BACKDOOR: Fields = {"clients": 100, "client_lr": 0.1, "server_lr": 0.1}
_BACKDOOR |= {"attacker_choice": "typical"}
_BACKDOOR_BY_DATA: dict[str, Fields] = {
    "mnist": {"pretrain_rounds": 20, "rounds": 90, "attack": "dba"},
    "fashion_mnist": {"pretrain_rounds": 25, "rounds": 100, "attack": "dba(epochs=20)"},
    "cifar10": {
        "pretrain_rounds": 200,
        "rounds": 100,
        "local_epochs": 2,
        "attack": f"dba(poison={5 / 64}, epochs=6, lr_decay=1)",
    },
}

# FLIP's paper has one honest client and one attacker. The other values are ours.
_LOGISTIC: Fields = {
    "data": "mnist",
    "model": "logistic",
    "partition": "iid",
    "clients": 2,
    "clients_per_round": 2,
    "attackers": 1,
    "pretrain_rounds": 50,
    "batch_size": 100,
    "client_lr": 0.001,
    "momentum": 0.0,
    "weight_decay": 0.0,
    "attack": "badnets(target=0, poison=0.2, epochs=1, lr=0.001, momentum=0, weight_decay=0)",
    "threshold": 0.3,
    "extra_thresholds": (0.0,),
}

# The optimiser, the weighting and the splits are ours.
_OBLIVION: Fields = {
    "clients_per_round": 30,
    "attackers": 0.2,
    "rounds": 200,
    "batch_size": 10,
    "momentum": 0.0,
    "weight_decay": 0.0,
    "weighting": "samples",
}
_OBLIVION_BY_DATA: dict[str, Fields] = {
    "femnist": {"model": "lenet5", "partition": "natural"},
    "cifar10": {"model": "vgg11", "partition": "iid", "clients": 500},
    "purchase": {"model": "mlp", "partition": "iid", "clients": 1000, "normalize": False},
}


def _backdoor(paper: str, data: str, schedule: str) -> Fields:
    fields = {"data": data} | _BACKDOOR | _BACKDOOR_BY_DATA[data]
    if schedule == "single_shot":
        fields["schedule"] = "single_shot(start=3)" if data == "cifar10" else schedule
        # No paper says when it measures. Two rounds after the last shot, the undefended model is
        # about as in Lin et al.'s table. Later, the backdoor can fade by itself.
        fields |= {} if data == "cifar10" else {"rounds": 10, "eval_every": 10}
    if paper == "flip":
        threshold = 0.4 if schedule == "continuous" else 0.0
        others = tuple(value for value in (0.0, 0.3, 0.4) if value != threshold)
        fields |= {"threshold": threshold, "extra_thresholds": others}
    return fields


PRESETS: dict[str, Fields] = {
    # What `make demo` runs. Shorter epochs and smaller batches suit 4,000 images.
    "demo": {
        "partition": "iid",
        "batch_size": 32,
        "pretrain_rounds": 20,
        "rounds": 45,
        "server_lr": 0.3,
        "attack": "dba(target=6, row=2, col=15, epochs=4, lr_decay=1)",
    },
    # For full MNIST, which `data` must point to.
    "standard": {
        "clients": 100,
        "pretrain_rounds": 30,
        "rounds": 80,
        "server_lr": 0.3,
        "attack": "dba",
    },
    # The usual protocol of papers on CIFAR-10. The values are ours.
    "cifar10_standard": {
        "data": "cifar10",
        "model": "resnet18",
        "augment": "crop_flip",
        "normalize": True,
        "clients": 100,
        "local_epochs": 2,
        "lr_schedule": "exponential(0.995)",
        "pretrain_rounds": 200,
        "rounds": 100,
    },
    **{
        f"{paper}_{data}_{schedule}": _backdoor(paper, data, schedule)
        for paper in ("lin", "flip")
        for data in _BACKDOOR_BY_DATA
        for schedule in ("single_shot", "continuous")
    },
    "flip_logistic_single_shot": _LOGISTIC | {"schedule": "single_shot(start=1)", "rounds": 1},
    "flip_logistic_continuous": _LOGISTIC | {"rounds": 20},
    **{
        f"oblivion_{data}": {"data": data} | _OBLIVION | fields
        for data, fields in _OBLIVION_BY_DATA.items()
    },
}
