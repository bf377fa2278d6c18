"""Lin et al., Table 3: six defences against the continuous attack."""

from absl import app

from experiments.papers.tables import Backdoors

_PUBLISHED = {  # MNIST, Fashion-MNIST and CIFAR-10.
    "No defence": ("96.20 / 99.82", "82.37 / 99.89", "77.96 / 82.13"),
    "DP": ("95.32 / 86.52", "79.57 / 99.70", "78.13 / 81.21"),
    "Trimmed mean": ("98.74 / 99.89", "80.37 / 99.75", "62.62 / 83.67"),
    "RFA": ("97.97 / 2.24", "82.26 / 22.93", "76.92 / 63.10"),
    "Clip and perturb": ("95.73 / 58.08", "67.77 / 25.43", "62.51 / 63.97 †"),
    "FLAME": ("98.08 / 0.31", "77.23 / 17.81", "77.44 / 81.60"),
    "Lin et al.": ("96.67 / 1.53", "78.88 / 15.21", "70.54 / 22.03"),
}
TABLE = Backdoors("continuous", _PUBLISHED, has_threshold=False)

if __name__ == "__main__":
    app.run(TABLE.main)
