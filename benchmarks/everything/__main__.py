"""Times every model, rule, attack, defence, reader and report: small and large, cold and warm."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from absl import app, flags, logging

from benchmarks import common, machine, rules
from benchmarks.everything import files, runs
from benchmarks.everything.sizes import SIZES, Size
from fljax import aggregators, attacks
from fljax.runtime.placement import Placement

_PARTS = ["start", "models", "calls", "rules", "attacks", "defenses", "readers", "reports"]
PARTS = flags.DEFINE_multi_enum("part", _PARTS, _PARTS, "What to time; give it once for each.")
CHOSEN = flags.DEFINE_multi_enum("size", list(SIZES), list(SIZES), "Give it once for each.")


def calls(size: Size, folder: Path, bandwidth: float) -> None:
    """The one-shot calls of rules and attacks: beside the machine, and beside their peers."""
    shape = f"{size.clients}x{size.width}"
    rules.alone(shape, bandwidth)
    with common.start_peer("rules_peer") as peer:
        rules.beside_peers(peer, shape, aggregators.get, rules.RULES)
        rules.beside_peers(peer, shape, attacks.get, rules.ATTACKS)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # JAX lists each backend that it does not find.
    Placement.start(None, most=1)
    flops, bandwidth = machine.flops(), machine.bandwidth()
    print(f"{machine.describe()}: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s.")
    parts: dict[str, Callable[[Size, Path], None]] = {
        "models": functools.partial(runs.models, flops=flops),
        "calls": functools.partial(calls, bandwidth=bandwidth),
        "rules": runs.aggregators,
        "attacks": runs.attacks,
        "defenses": runs.defenses,
        "readers": files.readers,
        "reports": files.reports,
    }
    with tempfile.TemporaryDirectory() as folder:
        if "start" in PARTS.value:
            files.start(Path(folder))
        for name in CHOSEN.value:
            print(f"\n{name}: {SIZES[name]}. Times are seconds, unless marked.")
            for part in filter(parts.__contains__, PARTS.value):
                parts[part](SIZES[name], Path(folder))


if __name__ == "__main__":
    app.run(main)
