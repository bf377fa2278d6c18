"""FLIP, Table 1: nine baselines and FLIP against the single-shot attack."""

from absl import app

from experiments.papers.methods import FLIP_BASELINES
from experiments.papers.tables import UNKNOWN, Backdoors

_CLAIMED = {  # MNIST, Fashion-MNIST and CIFAR-10. The table's own cells are not verified.
    "No defence": 3 * ("> 77 / > 80",),
    **dict.fromkeys(FLIP_BASELINES, UNKNOWN),
    "FLIP": 3 * ("at most 5 less / < 8",),
}
TABLE = Backdoors("single_shot", _CLAIMED)

if __name__ == "__main__":
    app.run(TABLE.main)
