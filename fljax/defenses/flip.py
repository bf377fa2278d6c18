"""FLIP's settings: its constants by data set, and its two variants.

References:
    Zhang et al., FLIP: A Provable Defense Framework for Backdoor Mitigation in Federated
    Learning, 2023.
"""

import dataclasses
import math
import warnings
from typing import Any, ClassVar, Literal, Self

from fljax.components import Setup
from fljax.defenses import flip_targets
from fljax.defenses.base import Defense
from fljax.defenses.flip_coach import FlipCoach, FlipState
from fljax.defenses.hardening import FIRM_HARDENING, REACH, Hardening
from fljax.defenses.quick_search import QUICK_STEPS, QUICK_SUCCESS
from fljax.inversion import Inversion, Method, NeuralCleanse
from fljax.models import Weights
from fljax.training import Client, Recipe
from fljax.values import BatchSize, Count, Index, NonNegative, Portion, Positive, Share, require

_CONSTANTS: dict[str, dict[str, Any]] = {
    name: dict(zip(("mnist", "fashion_mnist", "cifar10"), values, strict=True))
    for name, values in {
        "epochs": (10, 5, 8),
        "batch_size": (64, 128, 128),
        "lr": (0.01, 0.01, 0.001),
        "enough": (1, 1, 5),
        "stamped": (0.5, 0.6, 0.9),
        "min_success": (0.9, 0.9, 0.85),
        "warm_steps": (400, 600, 600),
        "steps": (200, 400, 200),
        "short_steps": (50, 100, 50),
        "max_size": (0.125, 0.125, 0.25),
    }.items()
}
_CACHE_BYTES = 2**28  # For all clients together, by default.
_OF_TARGETS = FIRM_HARDENING | {"warm_steps": QUICK_STEPS, "min_success": QUICK_SUCCESS}
_ONLY_OF_PAIRS = (
    *("cache", "enough", "steps", "short_steps", "max_size"),
    *("ranking", "idle_steps", "corner_start", "quirks"),
)


class FLIP(Defense, name="flip", title="FLIP", cites="zhang2023flip"):
    """Each client inverts triggers and trains them away (Zhang et al., 2023).

    Its other half, rejecting uncertain predictions, is the experiment's `threshold`. A field that
    is None takes its value from `constants` or from `variant`.
    """

    variant: Literal["clean", "released"] = "clean"
    budget: Portion = 1.0  # Scales the inverter's steps, which are most of a visit's work.
    constants: Literal["mnist", "fashion_mnist", "cifar10"] | None = None  # None: by the channels.
    inverter: Method = NeuralCleanse()
    explore: Share = 0.3  # The chance of a random target or pair.
    cache: Count | None = None  # Triggers that a client keeps.

    epochs: Count | None = None
    batch_size: BatchSize | None = None
    lr: Positive | None = None
    enough: Index | None = None
    stamped: Share | None = None
    min_success: Share | None = None
    warm_steps: Count | None = None
    steps: Count | None = None
    short_steps: Count | None = None
    max_size: Share | None = None

    ranking: Literal["loss_change", "size"] | None = None  # Of the pairs, after the warm-up.
    idle_steps: bool | None = None  # Whether a batch without a usable trigger is trained on.
    frozen_norm: bool | None = None  # Whether the model trains in inference mode.
    corner_start: bool | None = None  # Whether fresh masks start on the top-left corner.
    quirks: bool | None = None  # The released code's units, first pair, starts and coupling.

    # `targets` inverts towards each class, once a visit. `pairs` inverts in each batch, as the
    # paper does. None is `pairs` if the variant is `released` or a field that only they use is set.
    goals: Literal["targets", "pairs"] | None = None
    boost: Positive | None = None  # Multiplies the update, but by no more than 0.5 / server_lr.
    weight_decay: NonNegative | None = None  # Added to Adam's gradient.

    revision = 3
    has_own_loop = True
    _coach: ClassVar[type[FlipCoach]] = FlipCoach

    def suited_to(self, setup: Setup) -> Self:
        setup.require_images("flip")
        height, width, channels = setup.input_shape
        constants = self.constants or ("cifar10" if channels >= 3 else "mnist")
        released = self.variant == "released"
        affordable = _CACHE_BYTES // (setup.num_clients * 4 * height * width * (channels + 1))
        defaults = {name: by_data[constants] for name, by_data in _CONSTANTS.items()} | {
            "constants": constants,
            "cache": min(max(affordable, 2), math.perm(setup.num_classes, 2)),
            "ranking": "size" if released else "loss_change",
            "idle_steps": not released,
            "frozen_norm": released,
            "corner_start": released and constants == "cifar10",
            "quirks": released,
            "goals": self.goals or ("pairs" if released or self._set_for_pairs else "targets"),
            "boost": 1.0,
            "weight_decay": 0.0,
        }
        if defaults["goals"] == "targets":
            lr = min(defaults["lr"], _OF_TARGETS["lr"])
            defaults |= _OF_TARGETS | dict.fromkeys(_ONLY_OF_PAIRS) | {"lr": lr}
        unset: dict[str, Any] = {
            name: value for name, value in defaults.items() if getattr(self, name) is None
        }
        return dataclasses.replace(self, **unset)

    def check(self, setup: Setup) -> None:
        require(
            self.goals == "pairs" or not self._set_for_pairs,
            f"flip's {' and '.join(self._set_for_pairs)} can only be set with goals=pairs.",
        )
        if self.corner_start:
            warnings.warn(
                "flip starts its search on the top-left corner, as its released code does on "
                "CIFAR-10. That is where the default trigger is, which a defence cannot know. Use "
                "corner_start=False, or move the trigger, for a fair test.",
                stacklevel=1,
            )

    def init_client(self, setup: Setup) -> FlipState | flip_targets.Smallest:
        if self.goals == "targets":
            return flip_targets.Smallest.before_first_visit(setup.num_classes, setup.input_shape)
        assert self.cache is not None
        return FlipState.before_first_visit(self.cache, setup.num_classes, setup.input_shape)

    def inverted(self, state: Any, clients: Any) -> Inversion:
        return clients.by_target() if self.goals == "targets" else clients.cache.smallest()

    def passes(self, recipe: Recipe) -> Any:
        return self.epochs if self.goals == "targets" else Hardening.of(self).passes

    def train(self, client: Client) -> tuple[Weights, Any]:
        hardening = Hardening.of(self, coupled=self.quirks)
        if self.goals == "targets":
            local, state = flip_targets.visit(
                client, hardening, self.steps_from_noise, self.explore
            )
        else:
            coach = self._coach(client, hardening, self)
            local, memory = hardening.visit(client, coach, coach.arrive())
            state = coach.leave(memory)
        return client.boosted(local, self.boost, REACH), state

    @property
    def steps_from_noise(self) -> Any:
        """Before the budget. Only its root applies, as a mask needs many steps to get small."""
        return self.warm_steps / self.budget**0.5

    @property
    def _set_for_pairs(self) -> list[str]:
        return [name for name in _ONLY_OF_PAIRS if getattr(self, name) is not None]
