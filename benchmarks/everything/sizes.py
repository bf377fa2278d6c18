"""The two sizes: odd batches, 62 classes, and very uneven clients that all take part in a round."""

import dataclasses
from pathlib import Path

import numpy as np

from benchmarks import generate
from fljax.study.presets import Fields

CLASSES = 62
GREY, COLOUR, TABLE = (28, 28, 1), (32, 32, 3), (446,)


@dataclasses.dataclass(frozen=True)
class Size:
    clients: int
    samples: int  # Of a client, on average. Their numbers are log-normal.
    batch_size: int
    rounds: int
    width: int  # Of the updates in a one-shot call.
    rows: int  # In a file for the readers.
    runs: int  # In a sweep for the reports.

    def fields(self, folder: Path, shape: tuple[int, ...] = GREY) -> Fields:
        """An experiment on generated inputs of this shape, in a file of that folder."""
        file = folder / f"{self.clients}-{shape[0]}.npz"
        if not file.exists():
            self._write(file, shape)
        return {
            "data": str(file),
            "partition": "natural",
            "clients_per_round": self.clients,
            "attackers": self.clients // 5,
            "batch_size": self.batch_size,
            "rounds": self.rounds,
        }

    def _write(self, file: Path, shape: tuple[int, ...]) -> None:
        rng = np.random.default_rng(0)
        weights = rng.lognormal(0, 1.1, self.clients)
        sizes = 5 + np.round(weights / weights.mean() * (self.samples - 5)).astype(int)
        x, y = generate.samples(sizes.sum() + 8 * CLASSES, shape, CLASSES)
        x = 255 * x if len(shape) == 3 else x.astype(np.float32)
        owners = np.repeat(np.arange(self.clients), sizes)
        (x, x_test), (y, y_test) = (np.split(array, [len(owners)]) for array in (x, y))
        np.savez(file, x_train=x, y_train=y, x_test=x_test, y_test=y_test, clients=owners)


SIZES = {
    "small": Size(7, 150, batch_size=13, rounds=4, width=10_007, rows=3_001, runs=3),
    "large": Size(300, 23, batch_size=37, rounds=2, width=250_007, rows=70_001, runs=45),
}
