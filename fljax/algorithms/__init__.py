"""Federated optimisers: what clients and the server keep and exchange beside the model."""

from fljax.algorithms.base import Algorithm, Plain, Uploads, Visit

__all__ = ["Algorithm", "Plain", "Uploads", "Visit"]
