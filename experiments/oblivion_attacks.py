"""OBLIVION: three attacks, each with and without it, against five rules."""

from absl import app

from experiments.papers.methods import RULES
from experiments.papers.tables import Oblivion

TABLE = Oblivion(rules=list(RULES), parts=["OBLIVION"])

if __name__ == "__main__":
    app.run(TABLE.main)
