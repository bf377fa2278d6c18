"""Attacks that shift the benign mean as far as seems safe, without knowing the rule."""

import abc
from typing import Any, Literal

import jax
import jax.numpy as jnp

from fljax.attacks.base import Crafted, PoolAttack
from fljax.attacks.pool import Perturbation, Pool, Ray
from fljax.attacks.view import View
from fljax.components import Setup
from fljax.kernels.geometry import squared_distances_to
from fljax.kernels.matrix import Matrix
from fljax.values import Count, Real, require


class Perturbing(PoolAttack, abc.ABC):
    """Sends centre + γ·direction. OBLIVION moves the centre and reweights the direction."""

    logged = ("gamma",)

    @abc.abstractmethod
    def perturb(
        self, view: View, pool: Pool, centre: jax.Array, priority: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the update and γ, with the direction multiplied by `priority`."""

    def craft(self, key: jax.Array, state: Any, view: View) -> tuple[Crafted, Any]:
        pool = Pool(view)
        update, gamma = self.perturb(view, pool, pool.mean, 1)
        return update, {"gamma": gamma}


class LIE(Perturbing, name="lie"):
    """A little is enough: the benign mean plus z standard deviations (Baruch et al., 2019)."""

    z: Real | None = None  # By default from n and f, by the formula.
    n: Count | None = None  # By default this round's clients,
    f: Count | None = None  # and its attackers.
    formula: Literal["quantile", "plato"] = "quantile"

    def check(self, setup: Setup) -> None:
        require(
            self.z is None or (self.n is self.f is None and self.formula == "quantile"),
            "lie takes either z, or the n, f and formula that give it.",
        )
        clients = self.n or setup.clients_per_round
        require((self.f or 0) <= clients, f"lie's f={self.f} is more than n={clients}.")

    def perturb(
        self, view: View, pool: Pool, centre: jax.Array, priority: Any
    ) -> tuple[jax.Array, jax.Array]:
        z = self._z(self.n or len(view.seats), self.f or view.seats.sum())
        return centre + z * priority * pool.std, jnp.where(pool.count > 1, z, 0)

    def _z(self, clients: int, attackers: Any) -> Any:
        if self.z is not None:
            return self.z
        if self.formula == "plato":
            return jax.scipy.special.ndtr((clients / 2 - 1 + attackers) / clients)
        honest, to_win_over = clients - attackers, clients // 2 + 1 - attackers
        share = (honest - to_win_over) / jnp.maximum(honest, 1)
        return jax.scipy.special.ndtri(jnp.clip(share, 0.5, 0.999))


class MinMax(Perturbing, name="min_max"):
    """No farther from a benign update than they are apart (Shejwalkar and Houmansadr, 2021)."""

    perturbation: Perturbation = "unit"

    def perturb(
        self, view: View, pool: Pool, centre: jax.Array, priority: Any
    ) -> tuple[jax.Array, jax.Array]:
        centres, mask, squared_radius = self._balls(pool)
        ray = Ray.past(centres, centre, priority * pool.perturbation(self.perturbation, centre))
        distance = jnp.where(pool.count > 1, ray.farthest(squared_radius, mask), 0)
        return ray.at(distance), ray.gamma(distance)

    def _balls(self, pool: Pool) -> tuple[Matrix, jax.Array, jax.Array]:
        """The constraint, as balls of one radius in which the update must lie."""
        return pool.rows, pool.mask, pool.squared_diameter


class MinSum(MinMax, name="min_sum"):
    """No farther from all benign updates than one of them is (Shejwalkar and Houmansadr, 2021)."""

    bound: Literal["min", "max"] = "min"  # Which of them: the most central, or the least.

    def _balls(self, pool: Pool) -> tuple[Matrix, jax.Array, jax.Array]:
        # A sum of squared distances to the rows depends only on the distance to their mean.
        distances = jnp.where(pool.mask, squared_distances_to(pool.rows, pool.mean), jnp.nan)
        radius = jnp.nanmin(distances) if self.bound == "min" else jnp.nanmax(distances)
        return Matrix.of(pool.mean[None]), jnp.ones(1, bool), radius
