"""What each built-in method computes at its present revision, as a few numbers.

After raising a revision or adding a method, run `.venv/bin/python tests/revisions.py`. It adds the
numbers that are missing, and never changes those of a revision that it knows.
"""

import json
from pathlib import Path

import jax
import numpy as np
from helpers import METHODS, flat, with_everyone, with_rare_inputs

import fljax
from fljax.data import Partition
from fljax.engine.schedules import Schedule
from fljax.inversion import Method
from fljax.models.builtin import MODELS
from fljax.storage.identity import identify
from fljax.training import Augment
from fljax.training.optimizers import OPTIMIZERS

FILE = Path(__file__).with_suffix(".json")
_WITH = {  # Without these a method would have nothing to show.
    "aggregator": {"attack": "sign_flip(scale=2)"},
    "schedule": {"attack": "badnets(epochs=1)", "clients_per_round": 4},
    "client_optimizer": {"client_lr": 0.01},
    "model": {"clients": 40, "clients_per_round": 2, "attackers": 0, "client_lr": 0.001},
}
_VALUES = {
    **METHODS,
    "partition": [name for name in Partition.named if name != "natural"],
    "schedule": list(Schedule.named),
    "client_optimizer": list(OPTIMIZERS),
    "model": list(MODELS),
    "algorithm": ["scaffold", "fednova", "feddyn"],
    "augment": [name for name in Augment.named if name != "none"],
    "lr_schedule": ["exponential(0.5)", "steps(at=1)", "cosine(30)"],
}
_VALUES["defense"] = [
    *_VALUES["defense"],
    "flip(budget=0.01, epochs=2, batch_size=8, goals=pairs)",
    *(f"stamping(steps=3, inverter={name})" for name in Method.named),
]
_VALUES["attack"] = [*_VALUES["attack"], "label_flip(source=1, target=0)", "sentence(epochs=1)"]
CASES = [(field, value) for field, values in _VALUES.items() for value in values]


def simulation(field, value):
    digits, side = fljax.data.load("mnist_5k"), 32 if field == "model" else 14
    arrays = [x[::10] for x in (*digits.train, *digits.test)]
    resize = {14: lambda x: x[:, ::2, ::2], 32: lambda x: np.pad(x, [(0,), (2,), (2,), (0,)])}
    fields = {"model": "logistic", "clients": 10, "clients_per_round": 9, "attackers": 2}
    fields |= {"batch_size": 16, "eval_every": 3, **_WITH.get(field, {})}
    fields[field] = with_rare_inputs(value, (side, side))
    data = [resize[side](x) if x.ndim > 1 else x for x in arrays]
    if value in ("lstm", "transformer", "sentence(epochs=1)"):  # A line of pixels as tokens.
        data = [x[:, 7, :, 0] // 16 if x.ndim > 1 else x for x in data]
        fields["model"] = value if field == "model" else "lstm(hidden=8)"
    return fljax.Simulation(fljax.Experiment(data=data, **with_everyone(fields)), devices=1)


def key(field, value):
    """The method with the revisions of all that takes part."""
    identity = identify(simulation(field, value))
    revisions = [text for name, text in identity.items() if name.endswith(" revision")]
    return f"{field}={value} at {', '.join(revisions) or 1}"


def measure(field, value):
    """The length of the model's change in two rounds, and its extent in three fixed directions."""
    tried = simulation(field, value)
    first = state = tried.init()
    for _ in range(2):
        state, _ = tried.step(state)
    change = (flat(state.weights) - flat(first.weights)).astype(float)
    directions = np.cos(np.outer([1, 2, 3], np.arange(len(change)) ** 2 % 9973))
    return [float(f"{x:.6g}") for x in (np.linalg.norm(change), *(directions @ change))]


if __name__ == "__main__":
    known, pinned = json.loads(FILE.read_text()), {}
    for case in CASES:
        pinned[key(*case)] = known.get(key(*case)) or measure(*case)
        jax.clear_caches()
    lines = [f"{json.dumps(name)}: {numbers}" for name, numbers in pinned.items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
