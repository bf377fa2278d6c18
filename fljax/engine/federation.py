"""Who holds which samples, and who attacks."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fljax.data import Dataset, Partition, Samples
from fljax.data.partitions import draw_root_set
from fljax.engine.experiment import Experiment
from fljax.engine.randomness import Purpose, generator_for
from fljax.training import ClientData
from fljax.values import require


def with_population(experiment: Experiment, dataset: Dataset, partition: Partition) -> Experiment:
    """The experiment with the number of clients that the partition makes."""
    count = partition.num_clients(dataset, experiment.clients)
    experiment = dataclasses.replace(experiment, clients=count)
    experiment.check_population()
    return experiment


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

        holders = np.flatnonzero(sizes)
        needed = max(experiment.clients_per_round, experiment.num_attackers)
        require(
            len(holders) >= needed,
            f"Only {len(holders)} of {clients} clients get data from {partition.spell()}, but "
            f"clients_per_round and attackers need {needed}. Lower those, or divide more evenly.",
        )
        rng = generator_for(seed, Purpose.ATTACKERS)
        attackers = rng.permutation(holders)[: experiment.num_attackers]
        ranks = np.full(clients, -1)
        ranks[attackers] = np.arange(len(attackers))

        # A generous power of two, so that other seeds can share the compiled round.
        roomy = int(max(sizes.max(), min(3 * sizes.mean(), len(rows))))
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

    def client_data(self, client: Any) -> ClientData:
        """One client's samples. Its padding repeats its own last row."""
        size = self.sizes[client]
        places = self.starts[client] + jnp.minimum(jnp.arange(self.capacity), size - 1)
        return ClientData(self.store, self.rows[places], size)
