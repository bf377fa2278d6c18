"""A small sweep: a backdoor in a model of `mnist_5k`, with no defence, a rule and `all_targets`."""

from collections.abc import Sequence

from absl import app, flags, logging

import fljax
from fljax.reports.report import describe
from fljax.study.presets import PRESETS

SEEDS = flags.DEFINE_integer("seeds", 3, "Seeds to run, from 0.", lower_bound=1)
OUT = flags.DEFINE_string("out", "runs/demo_sweep", "The folder for the results.")

_ROWS: dict[str, dict[str, str]] = {
    "No defence": {},
    "Median": {"aggregator": "median"},
    "all_targets": {"defense": "all_targets"},
}


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # JAX lists each backend that it does not find.
    fljax.keep_compiled_programs()
    attack = {"DBA": PRESETS["demo"]["attack"]}
    try:
        fljax.sweep(PRESETS["demo"], rows=_ROWS, attack=attack, seeds=SEEDS.value, out=OUT.value)
    except ValueError as error:
        raise app.UsageError(str(error), exitcode=2) from None
    print(f"\nA DBA backdoor by 4 of each round's 10 clients.\n\n{describe(OUT.value)}")


if __name__ == "__main__":
    app.run(main)
