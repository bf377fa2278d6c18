"""Ctrl-C and SIGTERM, put off until the state is whole."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def deferred(
    wanted: Callable[[], bool] | None, before: Callable[[], None] = lambda: None
) -> Iterator[Callable[[], None]]:
    """Holds back a first signal while `wanted()`. With None, signals are left alone.

    The block gets a function that lets a waiting signal through, after it has called `before`.
    SIGTERM then raises `SystemExit`, unless the program has a handler for it.
    """
    active = wanted and threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in _SIGNALS if active}
    previous = {k: v for k, v in previous.items() if callable(v) or v == signal.SIG_DFL}
    pending: list[tuple[int, Any]] = []

    def deliver() -> None:
        while pending:
            number, frame = pending.pop()
            if not callable(handler := previous[signal.Signals(number)]):
                raise SystemExit(128 + number)
            handler(number, frame)

    def receive(number: int, frame: Any) -> None:
        pending.append((number, frame))
        if len(pending) > 1 or not (wanted and wanted()):
            deliver()

    def check() -> None:
        if pending:
            before()
            deliver()

    for number in previous:
        signal.signal(number, receive)
    try:
        yield check
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    deliver()
