"""Divides training samples among clients. No sample is used twice."""

import abc
from typing import ClassVar

import numpy as np

from fljax.components import Component
from fljax.data.dataset import Dataset
from fljax.values import Count, Positive, SettingError, require

ROOT_PER_CLASS = 10


class Partition(Component, abc.ABC, kind="partition"):
    """A way to give each training sample to one client."""

    follows_data: ClassVar[bool] = False  # Whether its clients are those that the data names.

    @abc.abstractmethod
    def owners(self, rng: np.random.Generator, labels: np.ndarray, num_clients: int) -> np.ndarray:
        """Returns the client of each sample, `[n]`. A client may get nothing."""

    def num_clients(self, dataset: Dataset, wanted: int) -> int:
        """How many clients there will be."""
        return wanted

    def divide(
        self, rng: np.random.Generator, dataset: Dataset, rows: np.ndarray, count: int
    ) -> np.ndarray:
        """`owners` for these rows of the training set."""
        return self.owners(rng, dataset.train.labels[rows], count)


class IID(Partition, name="iid"):
    """Equal random shares."""

    def owners(self, rng: np.random.Generator, labels: np.ndarray, num_clients: int) -> np.ndarray:
        return rng.permutation(len(labels)) % num_clients


class Dirichlet(Partition, name="dirichlet"):
    """Each class is divided by its own Dirichlet draw; a small alpha makes clients differ more.

    Unlike FLIP's released code, which sizes every class by class 0, it drops no sample.
    """

    alpha: Positive = 0.5

    def owners(self, rng: np.random.Generator, labels: np.ndarray, num_clients: int) -> np.ndarray:
        # Beyond these values the draw no longer changes, but its arithmetic can overflow.
        alphas = np.full(num_clients, np.clip(self.alpha, 1e-12, 1e12))
        owners = np.empty(len(labels), np.int64)
        for members in _shuffled_classes(rng, labels):
            edges = np.cumsum(rng.dirichlet(alphas))[:-1]
            # Evenly spaced points with a random offset round every share without bias.
            points = (np.arange(len(members)) + rng.random()) / len(members)
            owners[members] = np.searchsorted(edges, points, side="right")
        return owners


class Shards(Partition, name="shards"):
    """Each client gets a few equal shards of the samples sorted by class (McMahan et al., 2017)."""

    per_client: Count = 2

    def owners(self, rng: np.random.Generator, labels: np.ndarray, num_clients: int) -> np.ndarray:
        shards = num_clients * self.per_client
        require(
            shards <= len(labels),
            f"{num_clients} clients of {self.per_client} shards need {shards} samples, but there "
            f"are {len(labels)}. Lower clients or per_client.",
        )
        places = np.argsort(np.concatenate(_shuffled_classes(rng, labels)))
        return (rng.permutation(shards) % num_clients)[places * shards // len(labels)]


class Natural(Partition, name="natural"):
    """The clients that the data has, such as FEMNIST's writers. It sets the number of clients."""

    follows_data = True

    def owners(self, rng: np.random.Generator, labels: np.ndarray, num_clients: int) -> np.ndarray:
        raise SettingError("The partition natural needs the data's clients, not only its labels.")

    def num_clients(self, dataset: Dataset, wanted: int) -> int:
        require(
            dataset.num_clients,
            "The partition natural needs data with client ids: LEAF JSON, TFF HDF5, a table with "
            "--client_column, or an array of them. Use dirichlet, shards or iid for this data.",
        )
        return dataset.num_clients

    def divide(
        self, rng: np.random.Generator, dataset: Dataset, rows: np.ndarray, count: int
    ) -> np.ndarray:
        assert dataset.owners is not None
        return dataset.owners[rows]


def draw_root_set(rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
    """Picks the server's samples: 10 a class, but never more than a fifth of the class."""
    classes = _shuffled_classes(rng, labels)
    return np.concatenate([rows[: min(ROOT_PER_CLASS, len(rows) // 5)] for rows in classes])


def _shuffled_classes(rng: np.random.Generator, labels: np.ndarray) -> list[np.ndarray]:
    order = np.lexsort((rng.random(len(labels)), labels))
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
