"""The adaptive attack beside every fixed untargeted one, on `mnist_5k` with the default flags."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import pandas as pd
from absl import app, flags, logging

import fljax
from fljax.attacks import Attack, View
from fljax.attacks.base import as_function
from fljax.components import Setup

_OWN_RULES = ("DropContrary", "Reputation")
RULES = flags.DEFINE_multi_string(
    "aggregator",
    ["median", "trimmed_mean", "multi_krum", *(f"tests.own_rule.{name}" for name in _OWN_RULES)],
    "The rules. Built-in ones assume as many attackers as there are, unless given f.",
)
ATTACKERS = flags.DEFINE_integer("attackers", 2, "Of each round's 10 clients.")
SEEDS = flags.DEFINE_list("seeds", "0,1,2", "The seeds.")
OUT = flags.DEFINE_string("out", "runs/adaptive.csv", "A table with a row for each run.")

WITHOUT_POOL = ["sign_flip", "gaussian", "label_flip", "gradient_ascent"]
WITH_POOL = [
    *("lie(formula=quantile)", "lie(z=1.5)", "lie(z=-1.5)", "ipm(epsilon=0.1)", "ipm(epsilon=2)"),
    *("mimic()", "fang_krum()", "fang_trim()"),
    "oblivion(importance=updates, epsilon=0.5, high=1.5, low=0.5, beta_few=0.9, beta_many=0.5, "
    "xi_few=0.5, xi_many=0.1)",
    *(
        f"{name}(perturbation={kind})"
        for name in ("min_max", "min_sum", "agr_tailored")
        for kind in ("unit", "sign", "std")
    ),
]


class OneOf(Attack):
    """Runs the attack of this number. That is traced, so all share one compiled round."""

    choices: tuple[Attack, ...]
    number: float = 0

    probes_rule = True

    @property
    def knowledge(self) -> Any:
        return self.choices[0].knowledge

    def init(self, key: jax.Array, setup: Setup) -> Any:
        return [attack.init(key, setup) for attack in self.choices]

    def craft(self, key: jax.Array, state: Any, view: View) -> tuple[Any, Any]:
        def run(number: int) -> Any:
            crafted, own = self.choices[number].craft(key, state[number], view)
            rows = jax.vmap(as_function(crafted))(jnp.arange(len(view.seats)))
            return rows, [*state[:number], own, *state[number + 1 :]]

        branches = [functools.partial(run, number) for number in range(len(self.choices))]
        return jax.lax.switch(jnp.int32(self.number), branches)


def knowing(knowledge: str, spelling: str) -> Attack:
    attack: Any = Attack.resolve(spelling)
    if hasattr(attack, "base"):
        return dataclasses.replace(attack, base=knowing(knowledge, attack.base.spell()))
    return dataclasses.replace(attack, knowledge=knowledge)


def attacks(with_pool: Sequence[str], without_pool: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """Each attack's knowledge, name and object."""
    yield from (("any", name, name) for name in ("none", *without_pool))
    names = ["adaptive", *with_pool]
    for knowledge in ("own", "honest"):
        choices = tuple(knowing(knowledge, name) for name in names)
        yield from ((knowledge, name, OneOf(choices, i)) for i, name in enumerate(names))


def accuracy(**settings: Any) -> float | None:
    """The mean of the last 10 rounds, or None if the run diverged."""
    return fljax.run(fljax.Experiment(**settings), progress=False).summary["accuracy"]


def compare(runs: pd.DataFrame) -> pd.DataFrame:
    """For each rule and knowledge, mean accuracy in % under the adaptive and the best attack."""
    rows = []
    for rule, own in runs.groupby("rule", sort=False):
        for knowledge in ("own", "honest"):
            known = own[own["knowledge"].isin(["any", knowledge])]
            means = 100 * known.groupby("attack")["accuracy"].mean()
            fixed, diverged = means.drop(["none", "adaptive"]), known["accuracy"].isna().sum()
            figures = (means["none"], fixed.idxmin(), fixed.min(), means["adaptive"], diverged)
            rows.append((rule, knowledge, *figures))
    names = ["rule", "knowledge", "none", "best fixed", "its accuracy", "adaptive", "diverged runs"]
    return pd.DataFrame(rows, columns=names)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # JAX lists each backend that it does not find.
    rows, out = [], Path(OUT.value)
    out.parent.mkdir(parents=True, exist_ok=True)
    for rule in RULES.value:
        for knowledge, name, attack in attacks(WITH_POOL, WITHOUT_POOL):
            for seed in map(int, SEEDS.value):
                value = accuracy(
                    aggregator=rule, attack=attack, attackers=ATTACKERS.value, seed=seed
                )
                rows.append((rule, knowledge, name, seed, value))
            runs = pd.DataFrame(rows, columns=["rule", "knowledge", "attack", "seed", "accuracy"])
            runs.to_csv(out, index=False)
    print(compare(runs).to_string(index=False, float_format="%.1f"))


if __name__ == "__main__":
    app.run(main)
