"""FLIP's logistic regression: the samples that it accepts, and its bounds on the change of loss."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from absl import app

import fljax
from experiments.papers import methods, results, script, tables
from fljax.data import Samples, as_inputs
from fljax.inversion import theory

_SCHEDULES = ("single_shot", "continuous")


def _matrix(params: Any) -> np.ndarray:
    return np.vstack([params["Dense_0"]["kernel"], params["Dense_0"]["bias"]])


def _with_ones(samples: Samples, kept: Any) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.reshape(samples.inputs, (len(samples.labels), -1))[kept]
    return np.pad(inputs, ((0, 0), (0, 1)), constant_values=1), np.asarray(samples.labels)[kept]


def _last_round(preset: str, seed: int) -> list[dict[str, Any]]:
    """The defended run's last round, with FLIP and without it, from one model and the same keys."""
    plain = fljax.Experiment(**script.shared_fields(preset), seed=seed)
    fields = methods.rows(preset, script.size())["FLIP"]
    undefended, defended = map(fljax.Simulation, (plain, dataclasses.replace(plain, **fields)))
    state = defended.init()
    for _ in range(plain.rounds - 1):
        state, _ = defended.step(state)
    twin = dataclasses.replace(undefended.start(state.weights), round=state.round)
    weights = _matrix(undefended.step(twin)[0].params)
    change = _matrix(defended.step(state)[0].params) - weights

    clean = defended.dataset.test._replace(inputs=as_inputs(defended.dataset.test.inputs))
    triggered = defended.plan.attack.test_inputs((), clean)
    assert triggered is not None
    kinds = {"clean": _with_ones(clean, slice(None))}
    kinds["backdoor"] = _with_ones(triggered, np.asarray(triggered.labels != clean.labels))
    records = []
    for kind, samples in kinds.items():
        before, after = (theory.losses(*samples, w) for w in (weights, weights + change))
        lower, upper = theory.loss_bounds(*samples, change)
        bound = upper if kind == "clean" else lower
        records.append(
            {"preset": preset, "seed": seed, "kind": kind, "samples": len(before)}
            | {"lower": lower.sum(), "change": (after - before).sum(), "upper": upper.sum()}
            | {"convex": theory.convex_bound(*samples, weights, change).sum()}
            | {"bound": theory.extra_rejections(before, bound, plain.threshold)}
            | {"rejections": theory.extra_rejections(before, after - before, plain.threshold)}
        )
    return records


class Logistic(script.Table):
    """Its runs are followed by rows of another kind, for the bounds."""

    def row_names(self) -> Sequence[str]:
        return ["No defence", "FLIP"]

    def measure(self) -> pd.DataFrame:
        presets = [f"flip_logistic_{schedule}" for schedule in _SCHEDULES]
        runs = [script.train(preset, self.row_names()) for preset in presets]
        rounds = (_last_round(p, seed) for p in presets for seed in script.SEEDS.value)
        bounds = pd.DataFrame([record for records in rounds for record in records])
        if script.KEEP.value:
            results.keep_bounds(bounds, script.size())
        return pd.concat([*runs, bounds.assign(size=script.size())])

    def markdown(self, runs: pd.DataFrame) -> str:
        rates = [["Attack", "Defence", "Published", "Ours", "Clean accepted", "Backdoor accepted"]]
        losses = [
            ["Attack", "Samples", "Theorem 1", "Convex bound", "Change", "More rejected", "Bound"]
        ]
        for schedule in _SCHEDULES:
            name = schedule.replace("_", "-")
            own = runs[runs["preset"] == f"flip_logistic_{schedule}"]
            for size, part in own.groupby("size"):
                means = part.groupby("kind").mean(numeric_only=True)
                for row in self.row_names():
                    accuracy, success = part[part["row"] == row][list(results.RATES)].mean()
                    counts = (
                        accuracy * means.samples["clean"],
                        success * means.samples["backdoor"],
                    )
                    attack = f"{name} ({size}, {tables.seeds(part)})"
                    ours = tables.figures(part, row, *results.RATES), *(f"{x:,.0f}" for x in counts)
                    rates.append([attack, row, "? / about 5" * (row == "FLIP"), *ours])
                for kind, x in means.iterrows():
                    figures = (f"{x[key]:,.0f}" for key in ("convex", "change", "rejections"))
                    bound = f"at {'most' if kind == 'clean' else 'least'} {x.bound:,.0f}"
                    ends = f"{x.lower:,.0f} to {x.upper:,.0f}"
                    losses.append([name, f"{x.samples:,.0f} {kind}", ends, *figures, bound])
        return f"{tables.grid(rates)}\n\n{tables.grid(losses)}" if rates[1:] else "Not run."


TABLE = Logistic()

if __name__ == "__main__":
    app.run(TABLE.main)
