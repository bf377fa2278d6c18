"""FLIP against an attacker who also plants the trigger that defenders would invert."""

from absl import app

from experiments.papers.tables import UNKNOWN, Backdoors

_ROWS = ["No defence, adaptive attack", "FLIP", "FLIP, adaptive attack"]
TABLE = Backdoors("continuous", dict.fromkeys(_ROWS, UNKNOWN))

if __name__ == "__main__":
    app.run(TABLE.main)
