"""Checks a GPU against the CPU, and times rounds and a table beside PyTorch.

It reads no data but the embedded digits. Without a GPU it runs scaled down, which shows only that
it works.
"""

import os
import resource
import time
from collections.abc import Sequence

from absl import app, flags, logging

from benchmarks import common
from benchmarks.gpu import agreement, targets
from fljax.kernels.layout import on_cpu
from fljax.runtime.placement import Placement

_PARTS = [*targets.PARTS, "agreement"]
PARTS = flags.DEFINE_multi_enum("part", _PARTS, _PARTS, "What to run; give it once for each.")


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # JAX lists each backend that it does not find.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    started, device = time.perf_counter(), Placement.start(None, most=1).devices[0]
    print(f"Device: {device.device_kind}.", "SCALED DOWN: these are no GPU figures." * on_cpu())
    print("PyTorch does a part of the work, and its time is scaled up.")
    with common.start_peer() as peer:
        for name in filter(targets.PARTS.__contains__, PARTS.value):
            targets.PARTS[name](peer, on_cpu())
            print(f"  ({time.perf_counter() - started:.0f} s have passed.)", flush=True)
        agrees = "agreement" not in PARTS.value or agreement.check(peer, small=on_cpu())
        print(common.describe(peer, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))
    print(f"All of this took {time.perf_counter() - started:.0f} s.")
    if not agrees:
        raise SystemExit("The device's results differ from the CPU's.")


if __name__ == "__main__":
    app.run(main)
