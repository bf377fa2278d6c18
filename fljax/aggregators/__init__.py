"""Aggregation rules: from the clients' updates to one step of the global model."""

from fljax.aggregators.base import Aggregate, Aggregator, Updates
from fljax.aggregators.mean import FedAvg

__all__ = ["Aggregate", "Aggregator", "FedAvg", "Updates"]
