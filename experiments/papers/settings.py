"""Each paper's setting in full, reduced for a CPU, and so tiny that it only shows that it runs."""

from typing import Any, Literal

from fljax.study.presets import PRESETS

Fields = dict[str, Any]
Size = Literal["full", "reduced", "tiny"]
SIZES: tuple[Size, ...] = ("full", "reduced", "tiny")

_TINY: Fields = {"data": "mnist_5k", "model": "logistic", "partition": "iid"}


def fields(preset: str, size: Size) -> Fields:
    """What all rows of a table have in common."""
    full = PRESETS[preset]
    if size == "tiny":
        clients = min(full.get("clients", 100), 100)
        return full | _TINY | {"clients": clients, "pretrain_rounds": 1, "rounds": 4}
    return full | _reduced(preset) if size == "reduced" else full


def _reduced(preset: str) -> Fields:
    smaller: Fields = {"model": "cnn"} if "cifar10" in preset else {}
    if "logistic" in preset:  # It is small in full.
        return {}
    if preset.startswith("oblivion"):
        return smaller | {"rounds": 100, "eval_every": 2}
    smaller["pretrain_rounds"] = min(PRESETS[preset]["pretrain_rounds"], 60)
    smaller["rounds"] = min(PRESETS[preset]["rounds"], 30)
    # Under the continuous attack, the model goes as far in a third of the rounds.
    return smaller | ({"server_lr": 0.3} if "continuous" in preset else {})
