"""An experiment that is ready to run, one round at a time."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fljax import archive, data, fingerprint
from fljax.arrays import in_float32
from fljax.data import Partition, Samples
from fljax.engine import (
    breakdown,
    first_model,
    forms,
    plugin_fingerprints,
    privacy,
    token_inputs,
    trigger_pictures,
    workload,
)
from fljax.engine.evaluation import Scores, score
from fljax.engine.experiment import Experiment, source_of, write_value
from fljax.engine.federation import Federation, Split, with_population
from fljax.engine.metrics import Columns, Metrics
from fljax.engine.plan import Plan
from fljax.engine.playing import Played, Rounds, lowered
from fljax.engine.programs import Snapshot
from fljax.engine.randomness import Purpose, key_for
from fljax.engine.state import State, initial_state, placed
from fljax.fingerprint import Fingerprint
from fljax.models import Model, Weights
from fljax.runtime import hosts, stored_programs
from fljax.runtime.options import Options
from fljax.runtime.placement import Placement, narrowest
from fljax.values import Count, conform, require

_IN_PRETRAINING = ("client_optimizer", "augment")


class Pretrained(NamedTuple):
    """The model after some rounds of pre-training."""

    round: Any
    weights: Weights


class DivergedInPretraining(FloatingPointError):
    """Clean training blew up before round 1."""


class Simulation:
    """Checks an experiment and places its data. An impossible setting raises `ValueError`.

    Args:
        devices: How many to use in each process; by default all, but no more than the clients of a
            round. If JAX has not started yet, a CPU is given one host device for each core.
        chunk_size: Clients that a device holds at once; by default 1 on a CPU, and on a GPU what
            its free memory allows.
        rounds_per_dispatch: The most rounds that `steps` runs without a wait on the host; by
            default 1 on a CPU, and up to 32 on a GPU.
        deterministic: Makes a GPU repeat its results exactly, as a CPU always does.
        keep_updates: Every so many rounds, the metrics also have `updates`, the `[n, d]` as sent.
        debug: Runs each round without compiling it, so that a plug-in can print its arrays.
        dataset: The experiment's data, if it is loaded already.
    """

    @in_float32
    def __init__(
        self,
        experiment: Experiment,
        *,
        devices: int | None = None,
        chunk_size: int | None = None,
        rounds_per_dispatch: int | None = None,
        deterministic: bool = False,
        keep_updates: int | None = None,
        debug: bool = False,
        dataset: data.Dataset | None = None,
    ) -> None:
        with hosts.together():
            require(
                isinstance(experiment, Experiment), f"Expected an Experiment, not {experiment!r}."
            )
            self.options = Options(
                devices, chunk_size, rounds_per_dispatch, deterministic, keep_updates, debug
            )
            self.partition = Partition.resolve(experiment.partition)
            self.loaded = dataset or data.load(*source_of(vars(experiment)))
            placement = self.options.start(most=experiment.clients_per_round)
            self.dataset = token_inputs.suited_to_model(self.loaded, experiment.model)
            if first := first_model.FirstModel.find(experiment.init_from):
                normalize = first.normalize(experiment.normalize)
                experiment = dataclasses.replace(experiment, normalize=normalize)
            self.experiment = with_population(experiment, self.dataset, self.partition)
            self._federation = Federation.build(self.dataset, self.partition, self.experiment)
            root_size = len(self._federation.root.labels)
            given = (self.experiment, self.dataset, root_size, placement)
            plan = Plan.build(*given, keeps_updates=bool(keep_updates))
            privacy.check(plan, self.experiment)
            if plan.attack.withheld:
                self._federation = self._federation.without(plan.attack.withheld)
            self.client_sizes: np.ndarray = self._federation.sizes
            self.plan = dataclasses.replace(plan, placement=self._fitted(plan))
            self.first_weights = first.weights(plan.model) if first else None
            # How an accelerator runs convolutions. Unless it is set, the first round times them.
            self.convolutions: str | None = None

    @functools.cached_property
    def federation(self) -> Federation:
        """On the devices. A simulation that is only checked never puts it there."""
        return self._place(self._federation)

    @functools.cached_property
    @in_float32
    def fingerprints(self) -> dict[str, Fingerprint]:
        """What your plug-ins compute, by field. A compiled program is reused only if equal."""
        with hosts.together():
            return plugin_fingerprints.fingerprints(self.plan, self._federation)

    @in_float32
    def require_unchanged(self) -> None:
        """Refuses plug-ins that no longer compute what `fingerprints` says."""
        model = self.plan.model
        now = plugin_fingerprints.fingerprints(self.plan, self._federation)
        now |= {"model": model.traced()} if model.fingerprint else {}
        changed = [name for name in now if now[name].digest != self.fingerprints[name].digest]
        if changed:
            jax.clear_caches()  # They may hold the new code under the old fingerprint.
        require(
            not changed,
            f"What the {' and the '.join(changed)} computes changed while the run started. If you "
            "did not edit it or its files, it draws random numbers without its key.",
        )

    @property
    def shape(self) -> Any:
        """Equal for simulations of the same data that can be `Together`."""
        given = (dataclasses.replace(self.plan, placement=None), self._federation)  # type: ignore[arg-type]
        sizes = tuple((np.shape(x), np.result_type(x).kind) for x in jax.tree.leaves(given))
        lengths = (self.experiment.rounds, self.experiment.eval_every)
        return jax.tree.structure(given), sizes, lengths, *self.fingerprints.values()

    @functools.cached_property
    def split(self) -> Split:
        """Which training samples each client holds, and who attacks."""
        return self._federation.split()

    @property
    def starts_trained(self) -> bool:
        return bool(self.experiment.pretrain_rounds or self.first_weights)

    def init(self, on_round: Callable[[], object] = lambda: None) -> State:
        """Draws the model and pre-trains it, calling `on_round` after each round of that.

        Raises:
            FloatingPointError: Pre-training diverged.
        """
        done = 0
        for latest in self.pretraining():
            for _ in range(done, latest.round):
                on_round()
            done = latest.round
        return self.start(latest.weights)

    def pretraining(self, start: Pretrained | None = None) -> Iterator[Pretrained]:
        """Yields the start, and the model after each further dispatch. Each replaces the last."""
        _, key, drawn = self._draws()
        start = start or Pretrained(0, self.first_weights or drawn)
        yield start
        if start.round == self.experiment.pretrain_rounds:
            return
        clean = self.plan.pretraining()
        with self._as_it_is_now(*_IN_PRETRAINING):
            state = self._first_state(clean, key, start.weights)
        state = dataclasses.replace(state, round=self._place(np.int32(start.round)))
        rounds, done = (
            Rounds(self._in_form(clean), self.federation, self._as_it_is_now),
            start.round,
        )
        while done < self.experiment.pretrain_rounds:
            with self._as_it_is_now(*_IN_PRETRAINING):
                state, played = rounds.play(state, self.experiment.pretrain_rounds - done)
            done = played[-1].number
            if played[-1].record.diverged:
                raise DivergedInPretraining(f"Pre-training diverged in its round {done}.")
            yield Pretrained(done, state.weights)

    def start(self, weights: Weights) -> State:
        """The state before round 1, with this model."""
        key = self._draws()[0]
        with self._as_it_is_now():
            return self._first_state(self.plan, key, weights)

    @in_float32
    def restore(self, arrays: archive.Arrays) -> State:
        """The state whose leaves `archive.flatten` named."""
        return placed(self.plan, archive.restore(self._state_shapes(), arrays))

    def step(self, state: State, *, donate: bool = False) -> tuple[State, Metrics]:
        """Runs one round, and evaluates it if that is due.

        Args:
            donate: Lets the round reuse the memory of `state`, which then cannot be read again.
        Returns:
            The new state, and a row of `metrics.csv` with NaN for what was not measured. Its
            further entry `clients` holds the columns of `clients.csv`.
        """
        state, (metrics,) = self.steps(state, 1, donate=donate)
        return state, metrics

    @in_float32
    def steps(
        self, state: State, most: int, *, donate: bool = False
    ) -> tuple[State, list[Metrics]]:
        """`step` for one dispatch: at least one round and at most `most`, with a row for each."""
        most = conform(most, Count, "most")
        state = state if donate else jax.tree.map(jnp.copy, state)
        with self._as_it_is_now():
            state, played = self._rounds.play(state, most)
        return self._evaluated(state, played)

    @in_float32
    def lower(self, *others: "Simulation") -> jax.stages.Lowered:
        """The program of a dispatch, alone or batched with these. Its devices need not be there."""
        plan = dataclasses.replace(
            self.plan, placement=narrowest(x.plan.placement for x in (self, *others))
        )
        placement = forms.in_form(plan, self.convolutions).placement
        runs = [
            (dataclasses.replace(x.plan, placement=placement), x._federation)
            for x in (self, *others)
        ]
        with self._as_it_is_now():
            return lowered(runs, self._state_shapes())

    def scores_if_due(self, state: State) -> dict[str, float]:
        """`evaluate`, or NaN for each score if this round is not one to evaluate."""
        return self.evaluate(state) if self._is_due(int(state.round)) else self._columns.named(None)

    @in_float32
    def evaluate(self, state: State) -> dict[str, float]:
        """Measures the global model on the test set. Rates are fractions."""
        return self._columns.named(jax.device_get(self._score(Snapshot.of(self.plan, state))))

    @in_float32
    def breakdown(self, state: State) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The columns of `classes.csv` and of `client_accuracy.csv`, for the global model."""
        scores = jax.device_get(self._score(Snapshot.of(self.plan, state)))
        owners = self.dataset.test_owners if self.partition.follows_data else None
        by_client = breakdown.by_client(scores, self.dataset, self.split, owners)
        return breakdown.by_class(scores), by_client

    @in_float32
    def pictures(self, state: State) -> dict[str, np.ndarray]:
        """The arrays of `triggers.npz`."""
        with self._as_it_is_now("attack", "defense"):
            return trigger_pictures.pictures(self.plan, state, self.dataset.test.inputs[0])

    def components(self) -> dict[str, Any]:
        """The object behind each field of the experiment that names a component."""
        return self.plan.components() | {"partition": self.partition}

    def settings(self) -> dict[str, Any]:
        """Every field of the experiment, with components spelt in full."""
        spelt = {name: component.spell() for name, component in self.components().items()}
        spelt["init_from"] = first_model.spell(self.experiment.init_from)
        found = {"data": self.dataset.source, "normalize": self.plan.model.scaling is not None}
        found |= {"label": self.dataset.label} if self.dataset.label else {}
        if tokens := self.experiment.tokens:
            found["tokens"] = data.Tokenizer.resolve(tokens).spell()
        return vars(self.experiment) | spelt | found

    def flags(self) -> dict[str, str]:
        """`settings`, as the text of flags."""
        return {name: write_value(value) for name, value in self.settings().items()}

    @property
    def _columns(self) -> Columns:
        thresholds, every = self.experiment.extra_thresholds, self.options.keep_updates
        return Columns(thresholds, self.dataset.predicts_tokens, every)

    @functools.cached_property
    def _test(self) -> Samples:
        return self._place(self.dataset.test)

    @functools.cached_property
    def _rounds(self) -> Rounds:
        return Rounds(self._in_form(self.plan), self.federation, self._as_it_is_now, self._is_due)

    @in_float32
    def _in_form(self, plan: Plan, runs: int = 1) -> Plan:
        names = forms.candidates(plan)
        if names and (self.options.deterministic or hosts.are_several()):
            self.convolutions = forms.FIXED
        elif self.convolutions not in names:
            self.convolutions = forms.trial(plan, runs).fastest() if names else None
        return forms.in_form(plan, self.convolutions)

    def _fitted(self, plan: Plan) -> Placement:
        work = workload.measure(plan, self.dataset, self.client_sizes, self.experiment.eval_every)
        return self.options.fitted(plan.placement, work)

    def _first_state(self, plan: Plan, key: jax.Array, weights: Weights) -> State:
        return stored_programs.call(initial_state, plan, self.federation, key, self._place(weights))

    def _state_shapes(self) -> State:
        key, shapes = jax.eval_shape(jax.random.key, 0), self.plan.model.shapes
        with self._as_it_is_now():
            return jax.eval_shape(initial_state, self.plan, self._federation, key, shapes)

    def _evaluated(self, state: State, played: list[Played]) -> tuple[State, list[Metrics]]:
        due = [
            x.snapshot if self._is_due(x.number) and not x.record.diverged else None for x in played
        ]
        scores, rows = jax.device_get([x and self._score(x) for x in due]), []
        for one, snapshot, measured in zip(played, due, scores, strict=True):
            rows.append(self._columns.row(one, measured))
            if rows[-1]["diverged"] and snapshot:  # Evaluation showed it, after further rounds.
                number = self._place(np.int32(one.number))
                return dataclasses.replace(state, round=number, weights=snapshot.weights), rows
        return state, rows

    def _is_due(self, number: int) -> bool:
        return number % self.experiment.eval_every == 0 or number == self.experiment.rounds

    def _score(self, snapshot: Snapshot) -> Scores:
        plan, experiment = self.plan, self.experiment
        thresholds = np.array([experiment.threshold, *experiment.extra_thresholds], np.float32)
        # All attacks without a backdoor share one program.
        backdoors = plan.attack.backdoors(snapshot.attack) if plan.attack.has_backdoor else []
        given = (snapshot.weights, backdoors, self._test, thresholds)
        with self._as_it_is_now("attack" if plan.attack.has_backdoor else "model"):
            return stored_programs.call(score, plan.model, plan.placement, *given)

    @in_float32
    def _draws(self) -> tuple[jax.Array, jax.Array, Weights]:
        given = self.plan.model, np.uint32(self.experiment.seed)
        with self._as_it_is_now("model"):
            return self._place(stored_programs.call(_draw, *given))

    @contextlib.contextmanager
    def _as_it_is_now(self, *names: str, but: Sequence[str] = ()) -> Iterator[None]:
        """Programs in the block are in float32, and reused only if these plug-ins are unchanged.

        With no names that is all of them, `but` these. The model always counts, as a static
        argument.
        """
        counted = set(names or self.fingerprints) - set(but)
        found = tuple(x for name, x in self.fingerprints.items() if name in counted)
        is_plain = not self.fingerprints and not self.plan.placement.is_eager
        with (
            jax.enable_x64(False),
            fingerprint.version(found or None),
            stored_programs.used(is_plain),
        ):
            yield

    @in_float32
    def _place(self, tree: Any) -> Any:
        return self.plan.placement.put(tree)


@functools.partial(jax.jit, static_argnames="model")
def _draw(model: Model, seed: jax.Array) -> tuple[jax.Array, jax.Array, Weights]:
    key = jax.random.key(seed)
    return key, key_for(key, Purpose.PRETRAINING), model.init(key_for(key, Purpose.MODEL))
