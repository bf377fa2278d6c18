"""An experiment with its components built and checked: the argument of every compiled program."""

import dataclasses
import warnings
from typing import Any, Self

import jax

from fljax.aggregators import Aggregator, FedAvg, streaming
from fljax.attacks import Attack, NoAttack
from fljax.components import Setup
from fljax.data import Dataset, Samples
from fljax.defenses import Defense, NoDefense
from fljax.engine.experiment import Experiment
from fljax.engine.placement import Placement
from fljax.engine.schedules import Random, Schedule
from fljax.models import Model
from fljax.training import Optimizer, Recipe
from fljax.values import SettingError, require


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """Two plans that differ only in traced numbers share their compiled programs."""

    attack: Attack
    defense: Defense
    aggregator: Aggregator
    schedule: Schedule
    recipe: Recipe
    server_lr: Any
    server_optimizer: Optimizer = _static()
    weighting: str = _static()
    model: Model = _static()
    setup: Setup = _static()
    placement: Placement = _static()

    @classmethod
    def build(
        cls, experiment: Experiment, dataset: Dataset, root_size: int, placement: Placement
    ) -> Self:
        """Resolves the components, and refuses what cannot work before anything is compiled."""
        e = experiment
        model = Model.resolve(e.model, dataset.input_shape, dataset.num_classes, e.precision)
        model = model.freezing(e.frozen)
        default_schedule = "continuous" if isinstance(e.attackers, int) else "random"
        schedule = Schedule.resolve(default_schedule if e.schedule is None else e.schedule)
        at_once = schedule.at_once(e.num_attackers, e.clients, e.clients_per_round)
        optimizer = Optimizer.resolve(e.client_optimizer)
        setup = Setup(
            input_shape=model.input_shape,
            num_classes=model.num_classes,
            num_clients=e.clients,
            clients_per_round=e.clients_per_round,
            num_params=sum(leaf.size for leaf in jax.tree.leaves(model.shapes.params)),
            root_size=root_size,
            last_layer=model.last_layer,
        )
        plan = cls(
            attack=Attack.resolve(e.attack).suited_to(dataset.train).for_attackers(e.num_attackers),
            defense=Defense.resolve(e.defense).suited_to(setup),
            aggregator=Aggregator.resolve(e.aggregator).expecting(at_once, e.clients_per_round),
            schedule=schedule,
            recipe=Recipe(
                e.local_epochs,
                e.client_lr,
                e.momentum,
                e.weight_decay,
                e.batch_size,
                optimizer,
                proximal=e.proximal or None,
            ),
            server_lr=e.server_lr,
            server_optimizer=Optimizer.resolve(e.server_optimizer),
            weighting=e.weighting,
            model=model,
            setup=setup,
            placement=placement,
        )
        plan._check_components(dataset.test)
        plan._check_attackers(e, at_once)
        return plan

    @property
    def under_attack(self) -> bool:
        """Whether attackers do anything that honest clients do not."""
        return self.attack.changes_training or self.attack.crafts

    @property
    def streams(self) -> bool:
        """Whether updates are added up as they are made, because nobody needs to see them all."""
        return streaming.radius_of(self.aggregator) is not None and not self.attack.crafts

    def pretraining(self) -> Self:
        """The same clients under clean FedAvg at server rate 1, drawn uniformly."""
        return dataclasses.replace(
            self,
            attack=NoAttack(),
            defense=NoDefense(),
            aggregator=FedAvg(),
            schedule=Random(),
            server_lr=1.0,
            server_optimizer=Optimizer(),
        )

    def _check_components(self, test: Samples) -> None:
        try:
            for component in (self.attack, self.defense, self.aggregator, self.schedule):
                component.check(self.setup)
            self.attack.check_test_set(test)
        except ValueError as error:  # A user's plug-in raises the plain kind.
            raise SettingError(str(error)) from None
        require(
            self.setup.root_size or not self.aggregator.needs_root,
            "The aggregator needs a root set, for which a class must have 5 training samples.",
        )

    def _check_attackers(self, experiment: Experiment, at_once: int) -> None:
        count, schedule = experiment.num_attackers, self.schedule
        require(
            at_once <= experiment.clients_per_round,
            f"The schedule puts {at_once} attackers in a round, but clients_per_round="
            f"{experiment.clients_per_round}. "
            "Lower attackers, or use the schedule random. This holds even without an attack, "
            "whose run draws the same clients.",
        )
        require(
            not self.under_attack or schedule.start <= experiment.rounds,
            f"The schedule starts in round {schedule.start}, after the last of "
            f"rounds={experiment.rounds}. Start it earlier, or raise rounds.",
        )
        require(
            count or not experiment.attackers,
            f"attackers={experiment.attackers} of {experiment.clients} clients rounds to nobody. "
            "Raise the share, or set it to 0.",
        )
        told, f = Aggregator.resolve(experiment.aggregator).given_f, self.aggregator.given_f
        if told is None and f is not None and f < at_once:
            warnings.warn(
                f"The rule can withstand only f={f} attackers among {self.setup.clients_per_round}"
                f" updates, but a round has {at_once}. For a fair test of it, lower attackers or "
                "raise clients_per_round.",
                stacklevel=1,
            )
