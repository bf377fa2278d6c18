"""An experiment that is ready to run, one round at a time."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fljax import data
from fljax.arrays import in_float32
from fljax.attacks import NoAttack
from fljax.data import Partition, Samples
from fljax.engine import archive, origin
from fljax.engine.experiment import Experiment, write_value
from fljax.engine.federation import Federation, with_population
from fljax.engine.placement import Placement
from fljax.engine.plan import Plan
from fljax.engine.randomness import Purpose, key_for
from fljax.engine.round import run_round
from fljax.engine.scoring import score
from fljax.engine.state import State, initial_state
from fljax.models import Model, Weights
from fljax.values import Count, conform, require

Metrics = dict[str, Any]


_RATES = ("accuracy", "attack_success", "rejected")


class Pretrained(NamedTuple):
    """The model after some rounds of pre-training."""

    round: Any
    weights: Weights


class DivergedInPretraining(FloatingPointError):
    """Clean training blew up before round 1."""


class Simulation:
    """Checks an experiment and places its data. An impossible setting raises `ValueError`.

    Args:
        devices: How many to use; by default all, but no more than the clients of a round. If JAX
            has not started yet, a CPU is given one host device for each core.
        chunk_size: Clients that a device trains at once; by default 1 on a CPU, else 64.
        dataset: The experiment's data, if it is loaded already.
    """

    @in_float32
    def __init__(
        self,
        experiment: Experiment,
        *,
        devices: int | None = None,
        chunk_size: int | None = None,
        dataset: data.Dataset | None = None,
    ) -> None:
        require(isinstance(experiment, Experiment), f"Expected an Experiment, not {experiment!r}.")
        devices = conform(devices, Count | None, "devices")
        chunk_size = conform(chunk_size, Count | None, "chunk_size")
        self.partition = Partition.resolve(experiment.partition)
        self.dataset = dataset or data.load(experiment.data, experiment.label)
        self.experiment = experiment = with_population(experiment, self.dataset, self.partition)
        federation = Federation.build(self.dataset, self.partition, experiment)
        self.client_sizes: np.ndarray = federation.sizes
        placement = Placement.start(devices, chunk_size, most=experiment.clients_per_round)
        self.plan = Plan.build(experiment, self.dataset, len(federation.root.labels), placement)
        self._compiled = False
        self._federation = federation
        self.first_weights = origin.weights(experiment.init_from, self.plan.model)

    @functools.cached_property
    def federation(self) -> Federation:
        """On the devices. A simulation that is only checked never puts it there."""
        return self._place(self._federation)

    @property
    def starts_trained(self) -> bool:
        return bool(self.experiment.pretrain_rounds or self.first_weights)

    def init(self, on_round: Callable[[], object] = lambda: None) -> State:
        """Draws the model and pre-trains it, calling `on_round` after each round of that.

        Raises:
            FloatingPointError: Pre-training diverged.
        """
        for latest in self.pretraining():
            if latest.round:
                on_round()
        return self.start(latest.weights)

    def pretraining(self, start: Pretrained | None = None) -> Iterator[Pretrained]:
        """Yields the start, and the model after each further round. Each replaces the last."""
        _, key, drawn = self._draws()
        start = start or Pretrained(0, self.first_weights or drawn)
        yield start
        if start.round == self.experiment.pretrain_rounds:
            return
        clean = self.plan.pretraining()
        state = self._initial(clean, key, start.weights)
        state = dataclasses.replace(state, round=self._place(np.int32(start.round)))
        self._compile(clean, state)
        for number in range(start.round + 1, self.experiment.pretrain_rounds + 1):
            state, record = in_float32(run_round)(clean, self.federation, state)
            if record.diverged:
                raise DivergedInPretraining(f"Pre-training diverged in its round {number}.")
            yield Pretrained(number, state.weights)

    def start(self, weights: Weights) -> State:
        """The state before round 1, with this model."""
        return self._initial(self.plan, self._draws()[0], weights)

    @in_float32
    def restore(self, arrays: archive.Arrays) -> State:
        """The state whose leaves `archive.flatten` named."""
        key = jax.eval_shape(jax.random.key, 0)
        like = jax.eval_shape(
            initial_state, self.plan, self.federation, key, self.plan.model.shapes
        )
        return self._place(archive.restore(like, arrays))

    @in_float32
    def step(self, state: State, *, donate: bool = False) -> tuple[State, Metrics]:
        """Runs one round, and evaluates it if that is due.

        Args:
            donate: Lets the round reuse the memory of `state`, which then cannot be read again.
        Returns:
            The new state, and a row of `metrics.csv` with NaN for what was not measured. Its
            further entry `clients` holds the columns of `clients.csv`.
        """
        state = jax.block_until_ready(state if donate else jax.tree.map(jnp.copy, state))
        if not self._compiled:  # Before the clock starts.
            self._compile(self.plan, state)
            self._compiled = True
        started = time.perf_counter()
        state, record = jax.block_until_ready(run_round(self.plan, self.federation, state))
        seconds = time.perf_counter() - started

        number, (roster, numbers, diverged) = jax.device_get((state.round, record))
        scores = self._no_scores if diverged else self.scores_if_due(state)
        if not math.isnan(scores["collapsed"]) and not math.isfinite(scores["loss"]):
            scores, diverged = self._no_scores, True
        first = {name: scores.pop(name) for name in ("accuracy", "attack_success", "loss")}
        return state, {
            "round": int(number),
            **first,
            "seconds": seconds,
            "attackers": int(roster.attacker.sum()),
            **scores,
            **{name: value.item() for name, value in numbers.items()},
            "diverged": bool(diverged),
            "clients": roster._asdict(),
        }

    def scores_if_due(self, state: State) -> dict[str, float]:
        """`evaluate`, or NaN for each score if this round is not one to evaluate."""
        number, experiment = int(state.round), self.experiment
        due = number % experiment.eval_every == 0 or number == experiment.rounds
        return self.evaluate(state) if due else self._no_scores

    @in_float32
    def evaluate(self, state: State) -> dict[str, float]:
        """Measures the global model on the test set. Rates are fractions."""
        plan, experiment = self.plan, self.experiment
        thresholds = np.array([experiment.threshold, *experiment.extra_thresholds], np.float32)
        # All attacks without a backdoor share one program.
        attack = (plan.attack, state.attack) if plan.attack.has_backdoor else (NoAttack(), ())
        scores = jax.device_get(
            score(plan.model, plan.placement, state.weights, attack, self._test, thresholds)
        )
        rates = zip(*(getattr(scores, name).rates() for name in _RATES), strict=True)
        values = [float(scores.constant), float(scores.loss), *itertools.chain(*rates)]
        return dict(zip(self._no_scores, values, strict=True))

    def components(self) -> dict[str, Any]:
        """The object behind each field of the experiment that names a component."""
        plan = self.plan
        return {
            "model": plan.model,
            "partition": self.partition,
            "client_optimizer": plan.recipe.optimizer,
            "server_optimizer": plan.server_optimizer,
            "attack": plan.attack,
            "schedule": plan.schedule,
            "aggregator": plan.aggregator,
            "defense": plan.defense,
        }

    def settings(self) -> dict[str, Any]:
        """Every field of the experiment, with components spelt in full."""
        spelt = {name: component.spell() for name, component in self.components().items()}
        spelt["init_from"] = origin.spell(self.experiment.init_from)
        return vars(self.experiment) | spelt | {"data": self.dataset.source}

    def flags(self) -> dict[str, str]:
        """`settings`, as the text of flags."""
        return {name: write_value(value) for name, value in self.settings().items()}

    @functools.cached_property
    def _test(self) -> Samples:
        return self._place(self.dataset.test)

    @property
    def _no_scores(self) -> dict[str, float]:
        suffixes = ["", *(f"@{value}" for value in self.experiment.extra_thresholds)]
        rates = [name + suffix for suffix in suffixes for name in _RATES]
        return dict.fromkeys(["collapsed", "loss", *rates], math.nan)

    @in_float32
    def _draws(self) -> tuple[jax.Array, jax.Array, Weights]:
        return self._place(_draw(self.plan.model, np.uint32(self.experiment.seed)))

    @in_float32
    def _initial(self, plan: Plan, key: jax.Array, weights: Weights) -> State:
        return initial_state(plan, self.federation, key, self._place(weights))

    @in_float32
    def _compile(self, plan: Plan, state: State) -> None:
        memory = run_round.lower(plan, self.federation, state).compile().memory_analysis()
        if memory:
            needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
            plan.placement.require_memory(needed, "batch_size, chunk_size or clients_per_round")

    @in_float32
    def _place(self, tree: Any) -> Any:
        return jax.device_put(tree, self.plan.placement.replicated)


@functools.partial(jax.jit, static_argnames="model")
def _draw(model: Model, seed: jax.Array) -> tuple[jax.Array, jax.Array, Weights]:
    key = jax.random.key(seed)
    return key, key_for(key, Purpose.PRETRAINING), model.init(key_for(key, Purpose.MODEL))
