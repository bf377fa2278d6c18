"""FLIP without its hardening and without its threshold, and our control that stamps nothing."""

from absl import app

from experiments.papers.tables import UNKNOWN, WITHOUT_THRESHOLD, Backdoors

_ROWS = [f"No defence{WITHOUT_THRESHOLD}", "No defence", f"FLIP{WITHOUT_THRESHOLD}", "FLIP"]
TABLE = Backdoors(
    "flip", "continuous", dict.fromkeys([*_ROWS, "FLIP with nothing stamped"], UNKNOWN)
)

if __name__ == "__main__":
    app.run(TABLE.main)
