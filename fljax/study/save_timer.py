"""How often to save."""

import contextlib
import time
from collections.abc import Iterator

_LEAST_SECONDS = 2
_SHARE_OF_TIME = 0.02


class SaveTimer:
    """Saving is due every few seconds, or less often if it is slow."""

    def __init__(self) -> None:
        self._next = time.monotonic() + _LEAST_SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._next = started + max(_LEAST_SECONDS, (time.monotonic() - started) / _SHARE_OF_TIME)
