"""The rows of a run so far."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
import pandas as pd

from fljax import archive
from fljax.engine.metrics import Metrics
from fljax.engine.record import Roster

_FIRST_COLUMNS = ["round", "accuracy", "attack_success", "loss", "seconds"]


@dataclasses.dataclass
class History:
    """What `Simulation.step` returned in each round."""

    rows: list[Metrics] = dataclasses.field(default_factory=list)
    base_rate: float = math.nan  # The attack's success on the trained model before round 1.

    @classmethod
    def from_arrays(cls, arrays: archive.Arrays) -> Self:
        """The inverse of `arrays`."""
        rosters = _by_row(archive.under("clients", arrays))
        columns = {name: x.tolist() for name, x in archive.under("metrics", arrays).items()}
        pairs = zip(_by_row(columns), rosters, strict=True)
        return cls([row | {"clients": roster} for row, roster in pairs], float(arrays["base_rate"]))

    def arrays(self) -> dict[str, Any]:
        """For a checkpoint."""
        names = [name for name in self.rows[0] if name != "clients"]
        return {
            "base_rate": self.base_rate,
            **{f"metrics/{name}": np.array([row[name] for row in self.rows]) for name in names},
            **{f"clients/{name}": self._of_clients(name) for name in self._client_columns},
        }

    @property
    def diverged(self) -> bool:
        return bool(self.rows) and self.rows[-1]["diverged"]

    def metrics(self) -> pd.DataFrame:
        """A row for each round."""
        if not self.rows:
            return pd.DataFrame(columns=[*_FIRST_COLUMNS, "attackers", "collapsed"])
        table = pd.DataFrame(self.rows).drop(columns=["clients", "diverged"])
        return table.astype({"collapsed": "Int8"})

    def clients(self) -> pd.DataFrame:
        """A row for each sampled client and round."""
        columns = {name: self._of_clients(name) for name in self._client_columns}
        rounds = np.indices(columns["client"].shape, np.int32)[0] + 1
        named: dict[str, Any] = {"round": rounds, **columns}
        table = pd.DataFrame({name: column.ravel() for name, column in named.items()})
        table = table[table["client"] >= 0].reset_index(drop=True)  # Less the empty seats.
        return table.astype(dict.fromkeys({"attacker", "accepted", "dropped"} & set(table), int))

    @property
    def _client_columns(self) -> list[str]:
        given = self.rows[0]["clients"] if self.rows else ()
        return [x for x in Roster._fields if x in given or x not in Roster._field_defaults]

    def _of_clients(self, name: str) -> np.ndarray:
        return np.array([row["clients"][name] for row in self.rows])


def _by_row(columns: archive.Arrays) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
