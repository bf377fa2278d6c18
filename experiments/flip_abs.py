"""FLIP with ABS in place of its inverter, against the continuous attack."""

from absl import app

from experiments.papers.tables import UNKNOWN, Backdoors

_CLAIMED = {"FLIP": UNKNOWN, "FLIP with ABS": ("", "", "about 74 / about 22")}
TABLE = Backdoors("continuous", _CLAIMED)

if __name__ == "__main__":
    app.run(TABLE.main)
