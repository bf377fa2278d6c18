"""What a client knows, and the hooks through which attacks and defences change its training."""

import dataclasses
import functools
from typing import Any

import jax

from fljax.components import Logging, overrides
from fljax.models import Model, Params, Weights
from fljax.training.local import Batch, ClientData, Recipe, Step, fit, mean_cross_entropy


@dataclasses.dataclass(frozen=True)
class Client:
    """One client on one visit."""

    key: jax.Array  # Folded from the seed, the round and the client's id.
    model: Model
    weights: Weights  # The global model.
    data: ClientData
    recipe: Recipe
    message: Any  # What the defence sent from the server.
    state: Any  # What the defence left with this client on its last visit.
    server_lr: Any = dataclasses.field(default=1.0, kw_only=True)  # The public server rate.

    def stream(self, number: int) -> jax.Array:
        """A key for a plug-in's own draws, which leaves the order of the batches as it is."""
        return jax.random.fold_in(self.key, 2**31 - 1 - number)


class Trainer(Logging):
    """Local training. Override `train` for all of it, or another hook for a part."""

    def train(self, client: Any) -> tuple[Weights, Any]:
        """Returns the local model and the client's new state."""
        prepare = functools.partial(self.batch, client)
        loss = functools.partial(self.loss, client)
        project = functools.partial(self.after_local_step, client)
        start = (client.key, client.model, client.weights, client.data, client.recipe)
        return fit(*start, prepare=prepare, loss=loss, project=project), client.state

    def batch(self, client: Any, key: jax.Array, batch: Batch) -> Batch:
        """Changes a batch before the model sees it."""
        return batch

    def loss(self, client: Any, logits: jax.Array, batch: Batch, params: Params) -> jax.Array:
        """The scalar to minimise."""
        return mean_cross_entropy(logits, batch, params)

    def after_local_step(self, client: Any, step: Step, params: Params) -> Params:
        """Changes the parameters after a step of the optimiser."""
        return params

    def passes(self, recipe: Recipe) -> Any:
        """Roughly how many passes a visit makes over the data. It only balances the devices."""
        return recipe.epochs

    @property
    def changes_training(self) -> bool:
        """Whether a hook is overridden."""
        return bool(overrides(self, Trainer, "train", "batch", "loss", "after_local_step"))
