"""Ways to train a backdoor. Each wraps any backdoor, or another of them, as its `base`."""

import dataclasses
import difflib
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from fljax import spelling
from fljax.attacks.backdoors.badnets import BadNets
from fljax.attacks.backdoors.poisoning import Backdoor, Poisoning
from fljax.attacks.base import Attack, Attacker, Crafted
from fljax.attacks.view import Adversary, Knowledge, View
from fljax.components import Setup, overrides
from fljax.data import Dataset, Samples
from fljax.inversion import (
    Inversion,
    Inverter,
    Method,
    NeuralCleanse,
    Search,
    Sensitivity,
    universal,
)
from fljax.inversion.inverter import FIRST_COST
from fljax.kernels.geometry import clip_scales, safe_norm
from fljax.kernels.rows import select, take
from fljax.kernels.sorting import above_rank
from fljax.models import Params, Weights
from fljax.training import Batch, Step, cross_entropy
from fljax.values import Count, Iterations, Positive, Share, field_hints, require, suggest

_SEEN_RADII = (2, 6)  # Of the squares that `all_targets` repairs with by default.


class Tactic(Backdoor):
    """Hands every hook to its base. Its state is a pair: the base's, and its own.

    In a spelling, arguments of the base may stand beside its own: `pgd(target=3)`.
    """

    base: Attack = BadNets()

    @classmethod
    def bind_call(cls, call: spelling.Call) -> dict[str, Any]:
        own = {name: value for name, value in call.kwargs.items() if name in field_hints(cls)}
        arguments = super().bind_call(dataclasses.replace(call, kwargs=own))
        base = arguments.get("base", spelling.Call("badnets"))
        base = spelling.parse(base, "attack") if isinstance(base, str) else base
        if not isinstance(base, spelling.Call):
            return arguments
        others = {name: value for name, value in call.kwargs.items() if name not in own}
        for name in others:
            close = difflib.get_close_matches(name, field_hints(cls), n=1, cutoff=0.8)
            require(not close, f"{call.name} has no argument {name!r}. {suggest(name, close)}")
        require(
            not others.keys() & base.kwargs.keys(),
            f"{call.name} and its base both set {', '.join(others.keys() & base.kwargs.keys())}.",
        )
        return arguments | {"base": dataclasses.replace(base, kwargs={**base.kwargs, **others})}

    @property
    def core(self) -> Poisoning:
        return self._base.core

    @property
    def knowledge(self) -> Knowledge:
        return self.base.knowledge

    @property
    def withheld(self) -> tuple[int, ...]:
        return self.base.withheld

    @property
    def probes_rule(self) -> bool:  # type: ignore[override]
        return self.base.probes_rule

    @property
    def needs_features(self) -> bool:
        return self.base.needs_features

    @property
    def remembers(self) -> bool:
        return self.base.remembers or bool(overrides(self, Tactic, "remember"))

    @property
    def crafts(self) -> bool:
        return self.base.crafts or bool(overrides(self, Tactic, "craft"))

    def check(self, setup: Setup) -> None:
        require(
            isinstance(self.base, Backdoor),
            f"The base must be a backdoor, such as badnets or dba, not {self.base.spell()}.",
        )
        require(
            not overrides(self.base, Backdoor, "train"),
            f"{type(self).__name__} trains with its own loop, so the train of its base "
            f"{type(self.base).__name__} would be ignored. Override batch, loss, after_local_step "
            "or factor there instead.",
        )
        require(
            self.base.changes_training,
            f"{type(self.base).__name__} trains its attackers together, so {type(self).__name__} "
            "cannot be put around it.",
        )
        self.base.check(setup)

    def for_data(self, dataset: Dataset) -> Self:
        return dataclasses.replace(self, base=self.base.for_data(dataset)).suited_to(dataset.train)

    def for_attackers(self, count: int) -> Self:
        return dataclasses.replace(self, base=self.base.for_attackers(count))

    def check_test_set(self, test: Samples) -> None:
        self.base.check_test_set(test)

    def init(self, key: jax.Array, setup: Setup) -> Any:
        return self.base.init(key, setup), self.init_own(setup)

    def init_own(self, setup: Setup) -> Any:
        return self._first_numbers()

    def numbers(self, state: Any) -> dict[str, Any]:
        return self.base.numbers(state[0]) | super().numbers(state[1])

    def prepare(self, key: jax.Array, state: Any, adversary: Adversary) -> Any:
        base_key, own_key = jax.random.split(key)
        base = self.base.prepare(base_key, state[0], adversary)
        return base, self.prepare_own(own_key, state[1], adversary)

    def prepare_own(self, key: jax.Array, state: Any, adversary: Adversary) -> Any:
        return state

    def init_attacker(self, setup: Setup) -> Any:
        return self.base.init_attacker(setup)

    def remember(self, client: Attacker, local: Weights) -> Any:
        return self.base.remember(_for_base(client), local)

    def observe(self, key: jax.Array, state: Any, adversary: Adversary) -> Any:
        return self.base.observe(key, state[0], adversary), state[1]

    def batch(self, client: Attacker, key: jax.Array, batch: Batch) -> Batch:
        return self.base.batch(_for_base(client), key, batch)

    def loss(self, client: Attacker, logits: jax.Array, batch: Batch, params: Params) -> jax.Array:
        return self.base.loss(_for_base(client), logits, batch, params)

    def after_local_step(self, client: Attacker, step: Step, params: Params) -> Params:
        return self.base.after_local_step(_for_base(client), step, params)

    def factor(self, client: Attacker, change: Params) -> Any:
        return self._base.factor(_for_base(client), change)

    def craft(self, key: jax.Array, state: Any, view: View) -> tuple[Crafted, Any]:
        crafted, base = self.base.craft(key, state[0], view)
        return crafted, (base, state[1])

    def test_inputs(self, state: Any, clean: Samples) -> Samples | None:
        return self.base.test_inputs(state[0], clean)

    def held_out(self) -> Samples | None:
        return self.base.held_out()

    @property
    def _base(self) -> Backdoor:
        assert isinstance(self.base, Backdoor)
        return self.base


def _for_base(client: Attacker) -> Attacker:
    return dataclasses.replace(client, attack_state=client.attack_state[0])


class ConstrainAndScale(
    Tactic, name="constrain_and_scale", title="Constrain-and-scale", cites="bagdasaryan2020"
):
    """Penalises the distance from the global model, then scales (Bagdasaryan et al., 2020)."""

    alpha: Share = 0.7  # The weight of the task; the distance gets the rest.
    bound: Positive | None = None  # A known clipping bound, to which scaling is limited.

    def loss(self, client: Attacker, logits: jax.Array, batch: Batch, params: Params) -> jax.Array:
        distance = safe_norm(optax.tree.sub(params, client.weights.params))
        task = super().loss(client, logits, batch, params)
        return self.alpha * task + (1 - self.alpha) * distance

    def factor(self, client: Attacker, change: Params) -> Any:
        wanted = super().factor(client, change)
        if self.bound is None:
            return wanted
        return jnp.minimum(wanted, self.bound / optax.tree.norm(change))


class PGD(Tactic, name="pgd", title="PGD", cites="wang2020tails"):
    """Projects the local model onto a ball around the global one (Wang et al., 2020)."""

    radius: Positive = 1.0
    every: Count = 10  # Steps between projections. An epoch also ends with one.

    def after_local_step(self, client: Attacker, step: Step, params: Params) -> Params:
        params = super().after_local_step(client, step, params)
        change = optax.tree.sub(params, client.weights.params)
        due = ((step.batch + 1) % self.every == 0) | (step.batch + 1 == step.per_epoch)
        scale = jnp.where(due, clip_scales(optax.tree.norm(change), self.radius), 1)
        return optax.tree.add_scale(params, scale - 1, change)


class Neurotoxin(Tactic, name="neurotoxin", title="Neurotoxin", cites="zhang2022neurotoxin"):
    """Trains only the weights that honest training changes least (Zhang et al., 2022).

    Those are judged by the global model's change since the last attacked round, and in the first
    one by the gradient on clean samples of the attackers.
    """

    ratio: Share = 0.95  # Of the weights may change.
    samples: Iterations = 256  # For that gradient.

    def init_own(self, setup: Setup) -> Any:
        zeros = jnp.zeros(setup.num_params)
        return {"begun": False, "previous": zeros, "frozen": zeros.astype(bool)}

    def prepare_own(self, key: jax.Array, state: Any, adversary: Adversary) -> Any:
        current = ravel_pytree(adversary.weights.params)[0]

        def clean_gradient() -> jax.Array:
            inputs, labels = adversary.sample(key, self.samples)
            return jax.grad(lambda w: cross_entropy(adversary.logits(w, inputs), labels).sum())(
                current
            )

        benign = jax.lax.cond(state["begun"], lambda: current - state["previous"], clean_gradient)
        frozen = above_rank(jnp.abs(benign), jnp.floor(self.ratio * len(current)).astype(int))
        return {"begun": jnp.asarray(True), "previous": current, "frozen": frozen}

    def after_local_step(self, client: Attacker, step: Step, params: Params) -> Params:
        # SGD treats each weight alone, so this equals masking the gradient and the weight decay.
        start = client.weights.params
        frozen = ravel_pytree(start)[1](client.attack_state[1]["frozen"].astype(jnp.float32))
        params = jax.tree.map(lambda f, g, w: jnp.where(f, g, w), frozen, start, params)
        return super().after_local_step(client, step, params)


class FlipAdaptive(Tactic, name="flip_adaptive", title="Adaptive to FLIP", cites="zhang2023flip"):
    """Also plants the trigger that defenders would invert: the adaptive attack of FLIP's paper."""

    relabel: bool = True  # False leaves those samples their true labels.
    steps: Count = 400
    samples: Iterations = 32  # Of the attackers' images, to invert on.
    inverter: Method = NeuralCleanse()

    def check(self, setup: Setup) -> None:
        setup.require_images("flip_adaptive")
        super().check(setup)
        require(self.core.labels == "all_to_one", "flip_adaptive needs labels=all_to_one.")

    def init_own(self, setup: Setup) -> Inversion:
        return Inversion.failed(jnp.array([self.core.target]), setup.input_shape)

    def prepare_own(self, key: jax.Array, state: Inversion, adversary: Adversary) -> Inversion:
        model, weights, keys = adversary.model, adversary.weights, jax.random.split(key, 4)
        clean = adversary.sample(keys[0], self.samples)
        findings = self.inverter.examine(keys[1], model, weights, clean)
        objective = self.inverter.objective(model, weights, findings)
        start = Search.at(self.inverter.start(keys[2], 1, model.input_shape), FIRST_COST)
        goals = universal(clean.labels, state.targets)
        return Inverter(self.steps).invert(keys[3:], objective, clean.inputs, goals, start)[0]

    def batch(self, client: Attacker, key: jax.Array, batch: Batch) -> Batch:
        found, poisoned = take(client.attack_state[1], 0), self.core.poisoned(client, batch)
        as_many = found.succeeded & ~poisoned & (jnp.cumsum(~poisoned) <= poisoned.sum())
        batch = super().batch(client, key, batch)
        planted = self.core.planted(batch, found.trigger, as_many)
        return planted if self.relabel else planted._replace(labels=batch.labels)


class AllTargetsAdaptive(Tactic, name="all_targets_adaptive", title="Adaptive to All-targets"):
    """Hides from `all_targets`, whose maps it reads: only the whole trigger is to have an effect.

    fljax's own attack. Under another defence it has no maps, and only trains on the parts.
    """

    part: Share = 0.5  # Of the trigger's pixels, in the copies that keep their true labels.

    revision = 2

    def check(self, setup: Setup) -> None:
        setup.require_images("all_targets_adaptive")
        super().check(setup)

    def batch(self, client: Attacker, key: jax.Array, batch: Batch) -> Batch:
        base_key, part_key, stamp_key, faint_key = jax.random.split(key, 4)
        poisoned, planted = (
            self.core.poisoned(client, batch),
            super().batch(client, base_key, batch),
        )
        # Each poisoned sample comes again, with a part of its trigger, in place of a clean one.
        rank, count = jnp.cumsum(~poisoned) - 1, poisoned.sum()
        source = jnp.argsort(~poisoned)[rank]
        kept = jax.random.bernoulli(part_key, self.part, (*batch.inputs.shape[:-1], 1))
        parts = take((jnp.where(kept, planted.inputs, batch.inputs), batch.labels), source)
        samples = select(~poisoned & (rank < count), parts, (planted.inputs, planted.labels))
        # A chain of defences sends several messages.
        messages = jax.tree.leaves(client.message, lambda x: isinstance(x, Sensitivity))
        if maps := [message for message in messages if isinstance(message, Sensitivity)]:
            drawn = maps[0].draw(stamp_key, len(poisoned), _SEEN_RADII).trigger
            spare = ~poisoned & (rank >= count)
            stamped = (drawn.stamp(batch.inputs), batch.labels)
            samples = select(spare & (rank % 2 == 0), stamped, samples)
            for number, faint in enumerate(maps[0].faint):
                stamped = (faint.stamp(faint_key, batch.inputs), batch.labels)
                samples = select(spare & (rank % 8 == 1 + 4 * number), stamped, samples)
        return planted._replace(inputs=samples[0], labels=samples[1])
