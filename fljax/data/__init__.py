"""Data sets, the files that they come in, and their division among clients."""

from fljax.data.dataset import Dataset, Samples, as_inputs
from fljax.data.partitions import IID, Dirichlet, Partition
from fljax.data.sources import load

__all__ = ["IID", "Dataset", "Dirichlet", "Partition", "Samples", "as_inputs", "load"]
