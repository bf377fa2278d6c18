"""The built-in linen models, and the adapter that runs any linen module."""

from fljax.models.adapter import Model, Params, Weights
from fljax.models.builtin import CNN, Logistic

__all__ = ["CNN", "Logistic", "Model", "Params", "Weights"]
