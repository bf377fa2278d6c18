"""FLIP without its hardening or its threshold, and without each of our changes to it."""

from absl import app

from experiments.papers.tables import UNKNOWN, WITHOUT_THRESHOLD, Backdoors

_ROWS = [f"No defence{WITHOUT_THRESHOLD}", "No defence", f"FLIP{WITHOUT_THRESHOLD}", "FLIP"]
_ROWS += ["FLIP by pairs", "FLIP without its boost", "FLIP with nothing stamped"]
TABLE = Backdoors("continuous", dict.fromkeys(_ROWS, UNKNOWN))

if __name__ == "__main__":
    app.run(TABLE.main)
