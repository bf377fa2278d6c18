"""Who holds which samples, and who attacks."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from fljax.data import Dataset, Partition, Samples
from fljax.data.partitions import draw_root_set
from fljax.engine.experiment import Experiment
from fljax.engine.randomness import Purpose, generator_for
from fljax.training import ClientData
from fljax.training.augment import Augment, NoAugment
from fljax.values import require


def with_population(experiment: Experiment, dataset: Dataset, partition: Partition) -> Experiment:
    """The experiment with the number of clients that the partition makes."""
    count = partition.num_clients(dataset, experiment.clients)
    experiment = dataclasses.replace(experiment, clients=count)
    experiment.check_population()
    return experiment


class Split(NamedTuple):
    """Who holds which samples, as indices into the training set."""

    rows: np.ndarray  # Those of all clients, one client after another.
    sizes: np.ndarray  # [clients].
    root: np.ndarray  # The server's, and any that the attack withholds.
    attackers: np.ndarray  # The ids of the clients that the adversary controls, by rank.

    @property
    def owners(self) -> np.ndarray:
        """The client of each training sample, or −1 in the root set."""
        owners = np.full(len(self.rows) + len(self.root), -1)
        owners[self.rows] = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return owners

    def of(self, client: int) -> np.ndarray:
        """The rows of one client."""
        return self.rows[self.sizes[:client].sum() :][: self.sizes[client]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Federation:
    """The training data and a table of each client's rows. Its shapes rarely depend on the seed."""

    store: Samples
    root: Samples  # The server's; withheld from clients whether or not a method uses it.
    rows: Any  # [samples]; indices into the store, client after client.
    starts: Any  # [clients]; where each client's rows begin.
    sizes: Any  # [clients].
    ranks: Any  # [clients]; each attacker's number, and −1 for honest clients.
    attackers: Any  # [attackers]; their ids, by rank.
    capacity: int = dataclasses.field(metadata={"static": True})  # At least the largest size.

    @classmethod
    def build(cls, dataset: Dataset, partition: Partition, experiment: Experiment) -> Self:
        """Draws the root set, the partition and the attackers."""
        store, seed, clients = dataset.train, experiment.seed, experiment.clients
        root = draw_root_set(generator_for(seed, Purpose.ROOT_SET), store.labels)
        rng = generator_for(seed, Purpose.PARTITION)
        # Shuffled, so that a client's first samples are a random choice even if the file is sorted.
        rows = rng.permutation(np.delete(np.arange(len(store.labels)), root))
        owners = partition.divide(rng, dataset, rows, clients)
        require(
            np.shape(owners) == rows.shape and np.isin(owners, np.arange(clients)).all(),
            f"The partition must give each sample a client from 0 to {clients - 1}.",
        )
        sizes = np.bincount(owners, minlength=clients)

        holders = np.count_nonzero(sizes)
        needed = max(experiment.clients_per_round, experiment.num_attackers)
        require(
            holders >= needed,
            f"Only {holders} of {clients} clients get data from {partition.spell()}, but "
            f"clients_per_round and attackers need {needed}. Lower those, or divide more evenly.",
        )
        attackers = _attackers(experiment, sizes)
        ranks = np.full(clients, -1)
        ranks[attackers] = np.arange(len(attackers))

        # A generous power of two, so that other seeds can share the compiled round.
        roomy = max(int(sizes.max()), min(int(3 * sizes.mean()), len(rows)))
        return cls(
            store=store,
            root=store.take(root),
            rows=rows[np.argsort(owners, kind="stable")],
            starts=np.cumsum(sizes) - sizes,
            sizes=sizes,
            ranks=ranks,
            attackers=attackers,
            capacity=1 << (roomy - 1).bit_length(),
        )

    def without(self, withheld: tuple[int, ...]) -> Self:
        """Takes these samples from whoever holds them, and leaves all else as it was drawn."""
        kept = ~np.isin(self.rows, withheld)
        owners = np.repeat(np.arange(len(self.sizes)), self.sizes)
        sizes = np.bincount(owners[kept], minlength=len(self.sizes))
        require(
            np.all((sizes > 0) == (self.sizes > 0)), "The attack withholds all of a client's data."
        )
        return dataclasses.replace(
            self, rows=self.rows[kept], starts=sizes.cumsum() - sizes, sizes=sizes
        )

    def split(self) -> Split:
        """On the host."""
        root = np.delete(np.arange(len(self.store.labels)), self.rows)
        return Split(self.rows, self.sizes, root, self.attackers)

    def client_data(self, client: Any, augment: Augment = NoAugment()) -> ClientData:  # noqa: B008
        """One client's samples. Its padding repeats its own last row."""
        size = self.sizes[client]
        places = self.starts[client] + jnp.minimum(jnp.arange(self.capacity), size - 1)
        return ClientData(self.store, self.rows[places], size, augment)


def _attackers(experiment: Experiment, sizes: np.ndarray) -> np.ndarray:
    """Their ids, by rank. Among clients of equal size the choice is random."""
    choice, count = experiment.attacker_choice, experiment.num_attackers
    if isinstance(choice, tuple):
        empty = [client for client in choice[:count] if not sizes[client]]
        require(not empty, f"attacker_choice names clients that hold no data: {empty}.")
        return np.array(choice[:count], int)
    drawn = generator_for(experiment.seed, Purpose.ATTACKERS).permutation(np.flatnonzero(sizes))
    held = sizes[drawn]
    by = {
        "random": 0 * held,
        "typical": abs(held - held.mean()),
        "largest": -held,
        "smallest": held,
    }
    return drawn[np.argsort(by[choice], kind="stable")[:count]]
