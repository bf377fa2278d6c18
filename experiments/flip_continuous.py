"""FLIP, Table 2: nine baselines and FLIP against the continuous attack."""

from absl import app

from experiments.papers.methods import FLIP_BASELINES
from experiments.papers.tables import UNKNOWN, Backdoors

_CLAIMED = {  # MNIST, Fashion-MNIST and CIFAR-10. The table's own cells are not verified.
    "No defence": 3 * ("? / 3 to 20 above single-shot",),
    **dict.fromkeys(FLIP_BASELINES, UNKNOWN),
    "FLIP": ("about 2 less / about 2", "? / < 18", "about 71 / < 23"),
    "FLIP as released": UNKNOWN,
}
TABLE = Backdoors("continuous", _CLAIMED)

if __name__ == "__main__":
    app.run(TABLE.main)
