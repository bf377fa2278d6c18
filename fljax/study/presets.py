"""Named settings. A preset supplies defaults that other flags override."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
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
    # The configuration that FLIP's code has for full MNIST under the continuous attack.
    "flip_mnist_continuous": {
        "clients": 100,
        "pretrain_rounds": 10,
        "rounds": 90,
        "client_lr": 0.1,
        "server_lr": 0.1,
        "attack": "dba",
        "threshold": 0.4,
        "extra_thresholds": (0.0, 0.3),
    },
}
