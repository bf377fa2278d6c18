"""Stateful rules that fljax does not know, for the adaptive attack to find its way around."""

import jax.numpy as jnp

from fljax.aggregators import Aggregator


class DropContrary(Aggregator):
    """Cuts updates to the median norm, and drops the two that agree least with past aggregates."""

    def init(self, setup):
        return jnp.zeros(setup.num_params)

    def apply(self, key, past, updates):
        norms = jnp.linalg.norm(updates.params, axis=1) + 1e-12
        scales = jnp.minimum(jnp.nanmedian(jnp.where(updates.mask, norms, jnp.nan)) / norms, 1)
        agreement = jnp.where(updates.mask, updates.params @ past / norms, jnp.inf)
        kept = updates.mask & (agreement >= jnp.sort(agreement)[jnp.where(updates.count > 4, 2, 0)])
        aggregate = updates.combine(jnp.where(kept, scales / kept.sum(), 0))
        return aggregate, 0.5 * past + aggregate.params


class Reputation(Aggregator):
    """Weights a client down by how far from the mean it has been, in median distances."""

    tracks_clients = True

    def init(self, setup):
        return jnp.ones(setup.num_clients)

    def apply(self, key, records, updates):
        distances = jnp.linalg.norm(updates.params - updates.mean().params, axis=1) + 1e-12
        relative = distances / jnp.nanmedian(jnp.where(updates.mask, distances, jnp.nan))
        before = records[updates.clients]
        after = jnp.where(updates.mask, (before + jnp.minimum(relative, 10)) / 2, before)
        weights = jnp.maximum(jnp.maximum(after, relative), 1) ** -8
        return updates.mean(weights), records.at[updates.clients].set(after)
