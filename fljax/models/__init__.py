"""The built-in linen models, and the adapter that runs any linen module."""

from fljax.models.adapter import Model, Params, Weights
from fljax.models.builtin import CNN, MLP, VGG11, LeNet5, Logistic, ResNet18
from fljax.models.layers import Hidden

__all__ = [
    "CNN",
    "MLP",
    "VGG11",
    "Hidden",
    "LeNet5",
    "Logistic",
    "Model",
    "Params",
    "ResNet18",
    "Weights",
]
