"""OBLIVION's two parts, each alone and together."""

from absl import app

from experiments.papers.tables import Oblivion

TABLE = Oblivion(rules=["Multi-Krum", "Median"], parts=["prioritisation", "smoothing", "OBLIVION"])

if __name__ == "__main__":
    app.run(TABLE.main)
