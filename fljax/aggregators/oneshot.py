"""A rule as a compiled function of a matrix, with no simulation around it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax.aggregators.base import Aggregator
from fljax.aggregators.mean import FedAvg
from fljax.aggregators.mixing import PreAggregator
from fljax.aggregators.updates import Aggregate, Updates, mean_if_valid
from fljax.arrays import as_array, as_matrix, call, check_values, in_float32
from fljax.components import Setup, has_users_code
from fljax.fingerprint import Versions
from fljax.values import require


def get(rule: Any) -> "Rule":
    """Makes a spelling, a class or an object callable on updates.

    Example:
        >>> get("trimmed_mean(f=1)")([[1.0], [2.0], [4.0], [90.0]])
        Array([3.], dtype=float32)
    """
    return Rule(Aggregator.resolve(rule))


@dataclasses.dataclass(frozen=True)
class Rule:
    """What `get` returns. Both calls are compiled, and work under `jit` and `vmap`."""

    aggregator: Aggregator

    @in_float32
    def __call__(self, updates: Any, **context: Any) -> jax.Array:
        """Maps `[n, d]` to `[d]`, or to the new rows for a pre-aggregator.

        Args:
            context: As in `step`.
        """
        if type(self.aggregator) is FedAvg and not context:
            return call(_plain_mean, as_matrix(updates, "updates"))
        return call(
            _result, self.aggregator, *self._inputs(updates, **context), versions=self._versions
        )

    @in_float32
    def step(self, updates: Any, **context: Any) -> tuple[Aggregate, Any]:
        """Returns the aggregate, with who was accepted, and the state for the next call.

        Args:
            context: Any of `weights`, `mask` and `clients`, each `[n]`; `root` and `global_model`,
                each `[d]`; `num_clients`; `key`; and `state`, or entries of it by name.
        """
        return call(
            _step, self.aggregator, *self._inputs(updates, **context), versions=self._versions
        )

    @functools.cached_property
    def _versions(self) -> Versions | None:
        return Versions() if has_users_code(self.aggregator) else None

    def _inputs(
        self,
        updates: Any,
        *,
        weights: Any = None,
        mask: Any = None,
        clients: Any = None,
        num_clients: int | None = None,
        root: Any = None,
        global_model: Any = None,
        key: jax.Array | None = None,
        state: Any = None,
        **entries: Any,
    ) -> tuple[Setup, "Context", jax.Array, Any, dict[str, Any]]:
        rows = as_matrix(updates, "updates")
        count, width = rows.shape
        context = Context(
            weights=as_array(weights, "weights", (count,)),
            mask=as_array(mask, "mask", (count,), bool),
            clients=as_array(clients, "clients", (count,), np.int32),
            root=as_array(root, "root", (width,)),
            global_model=as_array(global_model, "global_model", (width,)),
            key=key,
        )
        setup = Setup.without_model(count, width, num_clients)
        context.check(self.aggregator, setup)
        init = functools.partial(self.aggregator.init, setup)
        check_state(state, init, " Pass the same num_clients= in every call.")
        return setup, context, rows, state, _state_entries(entries, init) if entries else {}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a simulation would supply beside the rows. None stands for the default."""

    weights: Any = None
    mask: Any = None
    clients: Any = None
    root: Any = None
    global_model: Any = None
    key: Any = None

    def check(self, aggregator: Aggregator, setup: Setup) -> None:
        aggregator.check(setup)
        require(not aggregator.needs_server, "This rule runs models, so it needs a simulation.")
        require(
            self.root is not None or not aggregator.needs_root,
            "This rule needs the server's own update: pass root=.",
        )
        require(
            self.global_model is not None or not aggregator.changes_model,
            "This rule acts on the model: pass global_model=.",
        )
        check_values(
            self.weights,
            lambda weights: np.all((weights >= 0) & (weights <= 1e30)),
            "weights must be from 0 to 1e30.",
        )
        check_values(
            self.clients,
            lambda ids: np.isin(np.arange(setup.num_clients), ids).sum() == len(ids),
            f"clients must be different ids from 0 to {setup.num_clients - 1}. For more, pass "
            "num_clients=.",
        )

    def updates(self, rows: jax.Array) -> Updates:
        """The screened round, with the defaults filled in."""
        count, width = rows.shape
        return Updates.screen(
            rows,
            buffers=jnp.zeros((count, 0)),
            mask=_or(self.mask, jnp.ones(count, bool)),
            weights=_or(self.weights, jnp.ones(count)),
            clients=_or(self.clients, jnp.arange(count)),
            model=_or(self.global_model, jnp.zeros(width)),
            root=self.root,
        )

    def random_key(self) -> jax.Array:
        return _or(self.key, jax.random.key(0))


def _or(given: Any, default: Any) -> Any:
    return default if given is None else given


def check_state(state: Any, init: Callable[[], Any], remedy: str = "") -> None:
    """Refuses a state, if one is given, that does not have the shapes of a fresh one."""
    if state is not None:
        given, needed = (jax.tree.map(np.shape, tree) for tree in (state, jax.eval_shape(init)))
        require(given == needed, f"The state has the shapes {given}, not {needed}.{remedy}")


def _state_entries(entries: dict[str, Any], init: Callable[[], Any]) -> dict[str, Any]:
    like = jax.eval_shape(init)
    known = like if isinstance(like, dict) else {}
    for name in entries:
        require(
            name in known,
            f"Unknown argument {name!r}. A rule's own settings go in its spelling, as in "
            'get("krum(f=2)").',
        )
    return {
        name: as_array(value, name, known[name].shape, known[name].dtype)
        for name, value in entries.items()
    }


@functools.partial(jax.jit, static_argnames="setup")
def _step(
    aggregator: Aggregator, setup: Setup, context: Context, rows: Any, state: Any, entries: Any
) -> tuple[Aggregate, Any]:
    state = _or(state, aggregator.init(setup))
    state = state | entries if entries else state
    updates, key = context.updates(rows), context.random_key()
    aggregate, state = aggregator.apply(key, state, updates)
    if aggregator.changes_model:
        stepped = updates.model + aggregate.params
        model = aggregator.after_step(jax.random.fold_in(key, 1), state, stepped)
        aggregate = aggregate._replace(params=model - updates.model)
    return aggregate, state


@functools.partial(jax.jit, static_argnames="setup")
def _result(
    aggregator: Aggregator, setup: Setup, context: Context, rows: Any, state: Any, entries: Any
) -> jax.Array:
    """A program of its own, from which XLA drops the work for the weights and the new state."""
    if isinstance(aggregator, PreAggregator):
        updates = context.updates(rows)
        return aggregator.mix(context.random_key(), updates).updates.rows.stored()
    return _step(aggregator, setup, context, rows, state, entries)[0].params


@jax.jit
def _plain_mean(rows: jax.Array) -> jax.Array:
    """FedAvg with no context. Only rows that may be invalid are read twice, to screen them."""

    def screened() -> jax.Array:
        return Context().updates(rows).mean().params

    mean = mean_if_valid(rows)
    return jax.lax.cond(jnp.isfinite(mean).all(), lambda: mean, screened)
