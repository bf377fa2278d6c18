"""Local training of one client, and evaluation."""

from fljax.training.client import Batch, Client, ClientData, Trainer
from fljax.training.local import Recipe, Step, cross_entropy, fit
from fljax.training.optimizers import Optimizer

__all__ = [
    "Batch",
    "Client",
    "ClientData",
    "Optimizer",
    "Recipe",
    "Step",
    "Trainer",
    "cross_entropy",
    "fit",
]
