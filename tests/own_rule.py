"""A stateful rule that fljax does not know, for the adaptive attack to find its way around."""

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
