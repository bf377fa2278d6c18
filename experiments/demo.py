"""Plants a backdoor in a model of `mnist_5k`, with no defence and with `all_targets`."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from absl import app, flags, logging

import fljax
from fljax.study.presets import PRESETS
from fljax.study.result import WINDOW, percent

SEEDS = flags.DEFINE_integer("seeds", 3, "Seeds to run, from 0.", lower_bound=1)
OUT = flags.DEFINE_string("out", "runs/demo", "The folder that gets a folder for each run.")

_COLUMNS = {
    "accuracy": "accuracy",
    "attack_success": "attack success",
    "attack_success_worst": "its worst round",
}


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # JAX lists each backend that it does not find.
    rows = []
    for defense in ("none", "all_targets"):
        for seed in range(SEEDS.value):
            print(f"Defence {defense}, seed {seed}", flush=True)
            experiment = fljax.Experiment(**PRESETS["demo"], defense=defense, seed=seed)
            try:
                summary = fljax.run(experiment, out=Path(OUT.value, f"{defense}-{seed}")).summary
            except ValueError as error:
                raise app.UsageError(str(error), exitcode=2) from None
            rates = {title: percent(summary[name]) for name, title in _COLUMNS.items()}
            rows.append({"defence": defense, "seed": seed, **rates})
    print(f"\nA DBA backdoor by 4 of each round's 10 clients; mean of the last {WINDOW} rounds.\n")
    print(pd.DataFrame(rows).to_string(index=False))
    print(f"\nReports: {OUT.value}/*/report.html")


if __name__ == "__main__":
    app.run(main)
