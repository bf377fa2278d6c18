"""Lin et al., Table 4: Mixup and Cutout against the continuous attack."""

from absl import app

from experiments.papers.tables import Backdoors

_PUBLISHED = {  # MNIST, Fashion-MNIST and CIFAR-10.
    "Mixup": ("", "", "78.12 / 86.57 †"),
    "Cutout": ("", "", "78.14 / 79.22 †"),
}
TABLE = Backdoors("continuous", _PUBLISHED, has_threshold=False)

if __name__ == "__main__":
    app.run(TABLE.main)
