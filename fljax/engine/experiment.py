"""The settings of one run. Each field is also a flag. This module does not import JAX."""

import ast
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from fljax.values import (
    BatchSize,
    Bounds,
    Count,
    Index,
    NonNegative,
    Positive,
    Seed,
    Share,
    conform,
    field_hints,
    mentions,
    require,
    suggest,
)

_Clients = Annotated[int, Bounds(1, 10**6, "a whole number from 1 to 1,000,000")]
_Fraction = Annotated[float, Bounds(0, math.nextafter(1, 0), "a share below 1")]
_Chance = Annotated[float, Bounds(0, math.nextafter(1, 0), "a chance from 0 to below 1")]


def _setting(default: Any, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": description})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """What to simulate. Components are spellings, such as `"dba(target=3)"`, or objects.

    Example:
        >>> Experiment(attack="dba", defense="all_targets").clients_per_round
        10
    """

    data: Any = _setting("mnist_5k", "A name from `fljax list`, or a file, folder or archive.")
    label: str = _setting(
        "", "A table's column of labels, or next_token. Default: the one that it can only be."
    )
    client_column: str = _setting("", "A table's column of client ids, for --partition=natural.")
    image_shape: tuple[Count, ...] = _setting(
        (), "Reads a table's rows as images: 28,28 or 32,32,3."
    )
    tokens: Any = _setting(
        "", "How text is cut: words(length=50) or characters. Default: by the data."
    )
    model: Any = _setting(
        None,
        "A name, or a module of linen or NNX. Default: cnn, resnet18, lstm or mlp, by the data.",
    )
    partition: Any = _setting(
        "dirichlet", "How clients divide the data: dirichlet, iid, shards or natural."
    )
    clients: _Clients = _setting(20, "Clients in all. Empty ones are never drawn.")
    clients_per_round: Count = _setting(10, "Clients drawn in each round.")
    sampling: Literal["fixed", "poisson"] = _setting(
        "fixed",
        "fixed draws clients_per_round; poisson lets each join by chance, as many on average.",
    )
    dropout: _Chance = _setting(0.0, "The chance that a drawn client sends nothing.")
    rounds: Count = _setting(30, "Rounds with the attack and the defence.")
    pretrain_rounds: Index = _setting(0, "Rounds of clean FedAvg at server rate 1 before those.")
    init_from: Any = _setting(
        "", "The first model: an earlier run's folder, or an npz, msgpack or safetensors file."
    )
    frozen: tuple[str, ...] = _setting(
        (), "Patterns of the parameters that nobody changes, as Conv*,Dense_0/bias."
    )
    augment: Any = _setting("none", "Changes every training batch: none, or crop_flip(padding=4).")
    normalize: bool | None = _setting(
        None, "Standardises each channel or feature. Default: True for tables and signals."
    )
    local_epochs: Count = _setting(1, "Passes of an honest client over its data.")
    batch_size: BatchSize = _setting(64, "Samples in a local step.")
    client_lr: Positive = _setting(0.05, "An honest client's learning rate.")
    lr_schedule: Any = _setting(
        "constant", "Multiplies all local rates: exponential(rate), steps(at, factor) or cosine."
    )
    momentum: Share = _setting(0.9, "An honest client's momentum, if its optimizer is sgd.")
    weight_decay: NonNegative = _setting(5e-4, "Times the weights, added to the local gradient.")
    proximal: NonNegative = _setting(0.0, "FedProx's mu: the pull towards the global model.")
    client_optimizer: Any = _setting("sgd", "An optax optimizer, such as adam(b1=0.8).")
    server_optimizer: Any = _setting("sgd", "An optax optimizer; its gradient is -aggregate.")
    server_lr: Positive = _setting(1.0, "The server's learning rate.")
    server_lr_schedule: Any = _setting("constant", "As lr_schedule, for the server's rate.")
    algorithm: Any = _setting(
        "plain", "The federated optimiser: plain, scaffold, fednova or feddyn."
    )
    weighting: Literal["uniform", "samples"] = _setting(
        "uniform", "Of updates: uniform or samples."
    )
    attack: Any = _setting("none", "What attackers do, such as dba(target=2).")
    attackers: Index | _Fraction = _setting(4, "A count of clients, or a share below 1.")
    attacker_choice: Literal["random", "typical", "largest", "smallest"] | tuple[Index, ...] = (
        _setting("random", "Who attacks: random; by size, typical, largest or smallest; or ids.")
    )
    schedule: Any = _setting(
        None, "continuous, single_shot or random. Default: continuous for a count, else random."
    )
    aggregator: Any = _setting("fedavg", "The server's rule for combining updates.")
    defense: Any = _setting("none", "What honest clients do against backdoors.")
    threshold: Share = _setting(0.0, "Predictions below this confidence are rejected.")
    extra_thresholds: tuple[Share, ...] = _setting((), "Further thresholds to log, as 0.3,0.4.")
    seed: Seed = _setting(0, "Fixes the split, the model, the sampling and every other draw.")
    eval_every: Count = _setting(1, "Rounds between evaluations. The last round is always one.")
    precision: Literal["float32", "bfloat16"] = _setting(
        "float32", "Of the model's arithmetic: float32 or bfloat16. Weights stay in float32."
    )

    def __post_init__(self) -> None:
        for name in ("frozen", "image_shape"):
            object.__setattr__(self, name, getattr(self, name) or ())
        for name, hint in field_hints(Experiment).items():
            object.__setattr__(self, name, conform(getattr(self, name), hint, name))
        if "natural" not in str(self.partition).lower():  # Else the data decides on `clients`.
            self.check_population()

    def check_population(self) -> None:
        """Refuses more clients in a round, or more attackers, than there are clients."""
        require(
            self.clients_per_round <= self.clients,
            f"clients_per_round={self.clients_per_round} is more than clients={self.clients}. "
            "Lower the first or raise the second.",
        )
        require(
            self.num_attackers <= self.clients,
            f"attackers={self.attackers} is more than clients={self.clients}. "
            "Lower the first or raise the second.",
        )
        if isinstance(ids := self.attacker_choice, tuple):
            require(
                len(set(ids)) == len(ids) >= self.num_attackers
                and max(ids, default=0) < self.clients,
                f"attacker_choice={write_value(ids)} must name at least the {self.num_attackers} "
                f"attackers, each once, by ids from 0 to {self.clients - 1}.",
            )

    @property
    def num_attackers(self) -> int:
        """The number of attackers in the population. A share rounds to the nearest, halves up."""
        if isinstance(self.attackers, int):
            return self.attackers
        return math.floor(self.attackers * self.clients + 0.5)


def source_of(fields: Mapping[str, Any]) -> tuple[Any, ...]:
    """The arguments of `data.load`."""
    shape = conform(fields["image_shape"] or (), tuple[Count, ...], "image_shape")
    return fields["data"], fields["label"], fields["client_column"], shape, fields["tokens"]


def check_names(names: Iterable[str]) -> None:
    """Refuses what is no field of `Experiment`."""
    fields = field_hints(Experiment)
    for name in names:
        require(name in fields, f"An experiment has no field {name!r}. {suggest(name, fields)}")


def read_value(name: str, text: str) -> Any:
    """A field's value from the text of its flag."""
    hint = field_hints(Experiment)[name]
    if hint == tuple[str, ...]:
        return tuple(filter(None, map(str.strip, text.split(","))))
    if mentions(hint, bool):
        return {"true": True, "false": False}.get(text.strip().lower(), text)
    return read_number(text) if mentions(hint, (int, float)) else text


def read_number(text: str) -> Any:
    """A number or a list of them. Other text stays as it is, for `conform` to refuse."""
    try:
        return ast.literal_eval(text.strip() or "()")
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text


def write_value(value: Any) -> str:
    """The inverse of `read_value`."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
