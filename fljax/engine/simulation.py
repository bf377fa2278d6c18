"""An experiment that is ready to run, one round at a time."""

import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax import data
from fljax.arrays import in_float32
from fljax.data import Partition
from fljax.engine.experiment import Experiment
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


class DivergedInPretraining(FloatingPointError):
    """Clean training blew up before round 1."""


class Simulation:
    """Checks an experiment and places its data. An impossible setting raises `ValueError`.

    Args:
        devices: How many to use; by default all, but no more than the clients of a round. If JAX
            has not started yet, a CPU is given one host device for each core.
        chunk_size: Clients that a device trains at once; by default 1 on a CPU, else 64.
    """

    @in_float32
    def __init__(
        self, experiment: Experiment, *, devices: int | None = None, chunk_size: int | None = None
    ) -> None:
        require(isinstance(experiment, Experiment), f"Expected an Experiment, not {experiment!r}.")
        devices = conform(devices, Count | None, "devices")
        chunk_size = conform(chunk_size, Count | None, "chunk_size")
        self.partition = Partition.resolve(experiment.partition)
        self.dataset = data.load(experiment.data, experiment.label)
        self.experiment = experiment = with_population(experiment, self.dataset, self.partition)
        federation = Federation.build(self.dataset, self.partition, experiment)
        self.client_sizes: np.ndarray = federation.sizes
        placement = Placement.start(devices, chunk_size, most=experiment.clients_per_round)
        self.plan = Plan.build(experiment, self.dataset, len(federation.root.labels), placement)
        self._compiled = False
        self.federation, self._test = self._place((federation, self.dataset.test))

    @in_float32
    def init(self, on_round: Callable[[], object] = lambda: None) -> State:
        """Draws the model and pre-trains it, calling `on_round` after each round of that.

        Raises:
            FloatingPointError: Pre-training diverged.
        """
        key, pretraining_key, weights = self._place(
            _draw(self.plan.model, np.uint32(self.experiment.seed))
        )
        if self.experiment.pretrain_rounds:
            clean = self.plan.pretraining()
            state = initial_state(clean, self.federation, pretraining_key, weights)
            self._compile(clean, state)
            for number in range(1, self.experiment.pretrain_rounds + 1):
                state, record = run_round(clean, self.federation, state)
                if record.diverged:
                    raise DivergedInPretraining(f"Pre-training diverged in its round {number}.")
                on_round()
            weights = state.weights
        return initial_state(self.plan, self.federation, key, weights)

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
        scores = dict.fromkeys(self._score_names, math.nan)
        due = number % self.experiment.eval_every == 0 or number == self.experiment.rounds
        if due and not diverged:
            measured = self.evaluate(state)
            diverged = not math.isfinite(measured["loss"])
            scores = scores if diverged else measured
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

    @in_float32
    def evaluate(self, state: State) -> dict[str, float]:
        """Measures the global model on the test set. Rates are fractions."""
        plan, experiment = self.plan, self.experiment
        thresholds = np.array([experiment.threshold, *experiment.extra_thresholds], np.float32)
        attack = (plan.attack, state.attack)
        scores = jax.device_get(
            score(plan.model, plan.placement, state.weights, attack, self._test, thresholds)
        )
        rates = zip(scores.accuracy.rates(), scores.attack_success.rates(), strict=True)
        values = [float(scores.constant), float(scores.loss), *itertools.chain(*rates)]
        return dict(zip(self._score_names, values, strict=True))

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
        return vars(self.experiment) | spelt | {"data": self.dataset.source}

    @functools.cached_property
    def _score_names(self) -> list[str]:
        suffixes = ["", *(f"@{value}" for value in self.experiment.extra_thresholds)]
        rates = [name + suffix for suffix in suffixes for name in ("accuracy", "attack_success")]
        return ["collapsed", "loss", *rates]

    def _compile(self, plan: Plan, state: State) -> None:
        memory = run_round.lower(plan, self.federation, state).compile().memory_analysis()
        if memory:
            needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
            plan.placement.require_memory(needed, "batch_size, chunk_size or clients_per_round")

    def _place(self, tree: Any) -> Any:
        return jax.device_put(tree, self.plan.placement.replicated)


@functools.partial(jax.jit, static_argnames="model")
def _draw(model: Model, seed: jax.Array) -> tuple[jax.Array, jax.Array, Weights]:
    key = jax.random.key(seed)
    return key, key_for(key, Purpose.PRETRAINING), model.init(key_for(key, Purpose.MODEL))
