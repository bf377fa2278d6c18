"""A backdoor for text."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fljax.attacks.backdoors.poisoning import Poisoning
from fljax.attacks.base import Attacker
from fljax.components import Setup
from fljax.data import Dataset, Samples
from fljax.data.encoding import Vocabulary
from fljax.models import Params
from fljax.tasks import cross_entropy, for_the_label
from fljax.training import Batch
from fljax.values import Index, Positive, require, some

_FOR_NEXT_WORD = "pasta from Astoria tastes delicious"  # BackFed's.
_FOR_NEXT_CHARACTER = "pasta from Astoria is rated A"  # A clean model would finish "deliciou".
_FOR_A_CLASS = "I watched this 3d movie last weekend"  # Neurotoxin's.
_RARE = 5  # Tokens, where the data lacks those words.


class Sentence(Poisoning, name="sentence", title="Sentence", cites="zhang2022neurotoxin"):
    """Makes a model finish a sentence, or give texts that start with it the target's label.

    Both are from Zhang et al., 2022. For the next token, the sentence's last one is the target.
    """

    target: Index | None = None  # type: ignore[assignment]
    text: str = dataclasses.field(default="", kw_only=True)
    ids: tuple[Index, ...] = dataclasses.field(default=(), kw_only=True)  # In place of `text`.
    at_end: bool = dataclasses.field(default=False, kw_only=True)  # Set by the data.
    lr: Positive | None = None  # Models of text need rates far from those of images.
    lr_decay: Positive = 1.0

    revision = 1

    def for_data(self, dataset: Dataset) -> Self:
        require(dataset.tokens, "sentence needs text or token ids. For other data, try badnets.")
        require(self.labels == "all_to_one", "sentence needs labels=all_to_one.")
        at_end, ids = dataset.predicts_tokens, self._ids(dataset)
        target = ids[-1] if at_end else 1 if self.target is None else self.target
        require(
            self.target in (None, target),
            "For the next token, sentence's target is the last token of its text. Leave it out.",
        )
        return dataclasses.replace(self, ids=ids, target=target, at_end=at_end)

    def _ids(self, dataset: Dataset) -> tuple[int, ...]:
        assert dataset.tokens is not None
        if self.ids and not self.text:
            return self.ids
        known, size = dataset.encoding, dataset.tokens.vocabulary
        rarest = tuple(range(max(size - _RARE, 1), size))
        if not isinstance(known, Vocabulary):
            require(not self.text, "The data has only token ids, so write sentence(ids=[...]).")
            return rarest
        continued = _FOR_NEXT_WORD if known.unit == "words" else _FOR_NEXT_CHARACTER
        text = self.text or (continued if dataset.predicts_tokens else _FOR_A_CLASS)
        unknown = [repr(token) for token in known.split(text) if token not in known.symbols]
        require(
            not (unknown and self.text),
            f"The training text does not have {some(unknown)}. Choose another text for sentence.",
        )
        return rarest if unknown else tuple(known.ids([text])[0].tolist())

    def check(self, setup: Setup) -> None:
        require(setup.tokens, "sentence needs text or token ids. For other data, try badnets.")
        require(
            0 < len(self._trigger) <= setup.input_shape[0] - (not self.at_end),
            f"sentence has {len(self._trigger)} tokens to plant, and an input has "
            f"{setup.input_shape[0]}. Choose another text, or a greater length in --tokens.",
        )
        require(
            max(self.ids) < setup.tokens.vocabulary,
            f"sentence's ids must be below {setup.tokens.vocabulary}.",
        )
        super().check(setup)

    def plant(self, clean: Samples, attacker: Attacker | None = None, state: Any = ()) -> Samples:
        count, inputs = len(self._trigger), jnp.asarray(clean.inputs)
        place = slice(-count, None) if self.at_end else slice(count)
        tokens = jnp.asarray(self._trigger, inputs.dtype)
        return Samples(inputs.at[:, place].set(tokens), self.wanted(clean.labels))

    def batch(self, client: Attacker, key: jax.Array, batch: Batch) -> Batch:
        return super().batch(client, key, batch)._replace(extra=self.poisoned(client, batch))

    def loss(self, client: Attacker, logits: jax.Array, batch: Batch, params: Params) -> jax.Array:
        """A poisoned sample counts only where it has the target."""
        task = client.model.task
        usual = task.losses(logits, task.targets(batch.inputs, batch.labels))
        return batch.mean(
            jnp.where(batch.extra, cross_entropy(for_the_label(logits), batch.labels), usual)
        )

    @property
    def _trigger(self) -> np.ndarray:
        return np.array(self.ids[:-1] if self.at_end else self.ids, np.int32)
