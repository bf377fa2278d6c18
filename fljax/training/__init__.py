"""Local training of one client, and evaluation."""

from fljax.tasks import Task, cross_entropy
from fljax.training.augment import Augment, CropFlip
from fljax.training.client import Client, Hooks, Trainer
from fljax.training.local import Batch, ClientData, Recipe, Step, fit
from fljax.training.optimizers import Optimizer

__all__ = [
    "Augment",
    "Batch",
    "Client",
    "ClientData",
    "CropFlip",
    "Hooks",
    "Optimizer",
    "Recipe",
    "Step",
    "Task",
    "Trainer",
    "cross_entropy",
    "fit",
]
