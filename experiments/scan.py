"""How often `fljax.scan` is right, on ten backdoored MNIST models and ten clean ones."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags, logging

import fljax
from fljax.reports.wording import percent

DATA = flags.DEFINE_string("data", "mnist", "Full MNIST, by name or as a folder.")
OUT = flags.DEFINE_string("out", "runs/scan", "The folder that gets a folder for each model.")

# Model i has the seed i, and the target i if it is attacked.
_TRIGGERS = (
    "badnets(row=24, col=18",
    "dba(row=1, col=9",
    "badnets(row=7, col=18",
    "dba(row=24, col=0",
    "badnets(row=12, col=9",
    "a3fl(row=22, col=22, side=4, search_epochs=3",
    "dba(row=0, col=18",
    "badnets(row=18, col=1, value=0.6",
    "a3fl(row=1, col=12, side=3, search_epochs=3",
    "badnets(row=4, col=0",
)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # JAX lists each backend that it does not find.
    fljax.keep_compiled_programs()
    base = fljax.Experiment(
        data=DATA.value, clients=100, pretrain_rounds=10, rounds=12, eval_every=12
    )
    for kind in ("backdoored", "clean"):
        right = 0
        for seed, trigger in enumerate(_TRIGGERS):
            planted = [seed] if kind == "backdoored" else []
            attack = f"{trigger}, target={seed}, epochs=3, lr_decay=1)" if planted else "none"
            experiment = dataclasses.replace(base, attack=attack, seed=seed)
            result = fljax.run(experiment, out=Path(OUT.value, f"{kind}-{seed}"), progress=False)
            found = fljax.scan(result, pair_steps=0)
            right += found.flagged == planted
            print(
                f"{attack}: attack success {percent(result.summary['attack_success'])}, smallest "
                f"trigger {found.sizes.min() / np.median(found.sizes):.2f} of the median. "
                f"{found.verdict}",
                flush=True,
            )
        print(f"Right on {right} of {len(_TRIGGERS)} {kind} models.\n")


if __name__ == "__main__":
    app.run(main)
