"""How much a device can do at once, as far as shapes tell before anything is compiled."""

import dataclasses
from collections.abc import Callable, Mapping

_SHARE_FOR_CHUNK = 0.5  # Of the free memory. The rest is for what this estimate misses.
_SAMPLES_AT_ONCE = 8192  # Wider chunks gain little, and more of their clients wait for the largest.
_MOST_ROUNDS, _SHARE_FOR_SNAPSHOTS = 32, 0.02


@dataclasses.dataclass(frozen=True)
class Workload:
    """What a round asks of one device."""

    clients: int
    batch_size: int
    mean_samples: int  # Of a client.
    model_bytes: int
    step_bytes: Callable[[], int]  # Of one client's step. Finding it takes a trace.
    resident: Mapping[str, int]  # The bytes that stay throughout a round, by their remedy.


def chunk_size(work: Workload, free: int) -> int:
    """How many clients an accelerator with this many free bytes should train at once."""
    room = _SHARE_FOR_CHUNK * (free - sum(work.resident.values()))
    most = max(min(int(room // work.step_bytes()), _SAMPLES_AT_ONCE // work.batch_size), 1)
    most = 1 << (most.bit_length() - 1)  # So that a little more free memory changes nothing.
    return -(-work.clients // -(-work.clients // most))  # Equal chunks leave the least padding.


def rounds_at_once(work: Workload, limit: int) -> int:
    """How many rounds a dispatch may hold. It keeps each one's model, for evaluation."""
    return max(min(int(_SHARE_FOR_SNAPSHOTS * limit // work.model_bytes), _MOST_ROUNDS), 1)
