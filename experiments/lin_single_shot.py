"""Lin et al., Table 2: six defences against the single-shot attack."""

from absl import app

from experiments.papers.tables import Backdoors

_PUBLISHED = {  # MNIST, Fashion-MNIST and CIFAR-10.
    "No defence": ("94.03 / 99.68", "77.93 / 99.8", "74.06 / 88.41"),
    "DP": ("94.08 / 100", "77.79 / 99.65", "71.18 / 89.20"),
    "Trimmed mean": ("97.88 / 0.44", "81.49 / 11.82", "75.78 / 15.59"),
    "RFA": ("97.60 / 0.43", "79.72 / 7.83", "78.84 / 7.83"),
    "Clip and perturb": ("62.38 / 35.33", "62.35 / 29.08", "64.66 / 74.20"),
    "FLAME": ("97.50 / 0.43", "76.92 / 15.93", "79.26 / 5.53"),
    "Lin et al.": ("97.24 / 0.16", "79.84 / 14.64", "79.84 / 8.95"),
}
TABLE = Backdoors("single_shot", _PUBLISHED, has_threshold=False)

if __name__ == "__main__":
    app.run(TABLE.main)
