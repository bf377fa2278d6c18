"""How much a device can do at once, as far as shapes tell before anything is compiled."""

import dataclasses
import math
from collections.abc import Callable, Mapping

from fljax.kernels.lanes import Lanes
from fljax.runtime.placement import Placement

# Of the free memory. The other half is for what these estimates miss.
_SHARE_FOR_CHUNK = _SHARE_FOR_LANES = 0.25
_SHARE_FOR_TESTS, _SHARE_FOR_SNAPSHOTS = 0.1, 0.02
_RESERVE = 2**31  # For what methods do outside the lanes, such as the server's inversions.
_COPIES_IN_TRAINING = 5  # Weights, momentum, gradient, and a step's new weights and momentum.
# The bytes of all lanes' step. A smaller one waits for its kernels to start, and a larger one is no
# more efficient.
_SMALL_STEP, _LARGE_STEP = 4e8, 4e9
_STEPS_BETWEEN_WAITS = 8
_NEARLY_EVEN = 0.15
_CLIENTS_FOR_A_LANE = 4  # In a batch of runs. Attackers, who train the longest, are fewer.
MOST_ROUNDS, _MOST_RUNS, _MOST_TESTED = 32, 32, 2048


@dataclasses.dataclass(frozen=True)
class Workload:
    """What a round asks of one device."""

    clients: int
    batch_size: int
    mean_samples: int  # Of a client.
    unevenness: float  # The batches of the largest client, over those of the mean one.
    eval_every: int
    model_bytes: int
    data_bytes: int
    sample_bytes: Callable[[], int]  # Of one sample's activations. Finding it takes a trace.
    resident: Mapping[str, int]  # The bytes that stay throughout a round, by their remedy.

    @property
    def client_bytes(self) -> int:
        """Of a client in a chunk, between its steps."""
        return _COPIES_IN_TRAINING * self.model_bytes

    @property
    def step_bytes(self) -> int:
        """Of a lane: its copies of the weights, and activations with their gradients."""
        return self.client_bytes + 2 * self.batch_size * self.sample_bytes()

    def peak(self, placement: Placement, runs: int = 1) -> int:
        """An estimate of all that a dispatch of so many runs needs on an accelerator."""
        assert placement.lanes is not None
        clients = runs * min(placement.chunk_size, self.clients)
        training = clients * self.client_bytes + placement.lanes.width(clients) * self.step_bytes
        return self.data_bytes + runs * self.own_bytes(placement.snapshots) + training + _RESERVE

    def own_bytes(self, snapshots: int) -> int:
        """What a run holds throughout a dispatch, beside the data."""
        return sum(self.resident.values()) - self.data_bytes + snapshots * self.model_bytes

    def room(self, free: int) -> int:
        """What the resident arrays leave of these bytes."""
        return free - sum(self.resident.values()) - _RESERVE


def chunk_size(work: Workload, free: int) -> int:
    """How many clients an accelerator with this many free bytes should hold at once."""
    most = _power_of_two(_SHARE_FOR_CHUNK * work.room(free) / work.client_bytes)
    return -(-work.clients // -(-work.clients // most))  # Equal chunks leave the least padding.


def lanes(work: Workload, free: int) -> Lanes:
    """So many that all lanes end about when the largest client does."""
    most = _power_of_two(min(_SHARE_FOR_LANES * work.room(free), _LARGE_STEP) / work.step_bytes)
    share = 1 / math.ceil(work.unevenness - _NEARLY_EVEN)  # Coarse, so that seeds share a program.
    return Lanes(share, _power_of_two(_SMALL_STEP / work.step_bytes), most, _STEPS_BETWEEN_WAITS)


def test_block(work: Workload, free: int) -> int:
    """How many test samples an accelerator should take at once."""
    room = _SHARE_FOR_TESTS * work.room(free)
    return min(_power_of_two(room / work.sample_bytes()), _MOST_TESTED)


def snapshots(work: Workload, limit: int, rounds: int) -> int:
    """How many models a dispatch of these rounds keeps for evaluation. The last round has one."""
    due = min(-(-rounds // work.eval_every) + 1, rounds)
    return min(due, _power_of_two(_SHARE_FOR_SNAPSHOTS * limit / work.model_bytes))


def runs_at_once(work: Workload, free: int, lanes: Lanes, snapshots: int) -> int:
    """How many such runs fill an accelerator's lanes, if it can hold them."""
    each = work.own_bytes(snapshots) + work.clients * work.client_bytes
    fitting = _power_of_two(_SHARE_FOR_CHUNK * (free - work.data_bytes) / each)
    return min(fitting, -(-_CLIENTS_FOR_A_LANE * lanes.most // work.clients), _MOST_RUNS)


def _power_of_two(most: float) -> int:
    """Up to `most`, and at least 1. A little more free memory then changes nothing."""
    return 1 << (max(int(most), 1).bit_length() - 1)
