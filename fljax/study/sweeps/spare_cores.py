"""Processes of this machine for a sweep, where one run would leave cores idle."""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from fljax.engine import workload
from fljax.kernels.layout import on_cpu
from fljax.runtime import devices
from fljax.study.sweeps.planning import Builder, Job

_PROCESS_BYTES = 2**30  # For JAX and its programs.
_SHARE_OF_MEMORY = 0.5  # The rest is for what the estimate misses.


def workers_for(jobs: Sequence[Job], builder: Builder) -> int:
    """So many that every core has a client, if the memory holds them."""
    most = len(jobs) if on_cpu() else 1
    for job in {job.shape: job for job in jobs}.values():
        if (most := min(most, -(-devices.cores() // job.devices))) == 1:
            break
        run = builder.simulation(job.point)
        work = workload.measure(run.plan, run.dataset, run.client_sizes, run.experiment.eval_every)
        each = sum(work.resident.values()) + work.step_bytes + _PROCESS_BYTES // job.devices
        most = min(most, int(_SHARE_OF_MEMORY * run.plan.placement.memory[0] / each))
    return max(most, 1)


@contextlib.contextmanager
def pool(workers: int) -> Iterator[Executor]:
    """If the block is interrupted or this process dies, each worker saves its run and ends."""
    theirs, ours = multiprocessing.Pipe(duplex=False)
    spawn = multiprocessing.get_context("spawn")
    with theirs, ours, _Pool(workers, spawn, _stop_when_closed, (theirs,)) as opened:
        try:
            yield opened
        except BaseException:
            ours.close()
            raise


class _Pool(ProcessPoolExecutor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(_last_if_stopped, functools.partial(function, *args, **kwargs))


def _last_if_stopped(task: Callable[[], Any]) -> Any:
    try:
        return task()
    except SystemExit:  # The pool would catch it, and hand this worker the next run.
        os._exit(1)


def _stop_when_closed(pipe: Connection) -> None:
    """A worker must act on one signal only, as a second would cut its saving short."""
    was_lost = threading.Semaphore(0)

    def wait() -> None:
        pipe.poll(None)
        while True:
            os.kill(os.getpid(), signal.SIGINT)
            was_lost.acquire()

    def note_loss(ignored: Any) -> None:
        """Python drops what is raised in a callback of the garbage collector, and JAX has one."""
        if isinstance(ignored.exc_value, SystemExit):
            was_lost.release()
        else:
            sys.__unraisablehook__(ignored)

    os.setpgrp()  # Out of the reach of Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The pool sends it to all when one has ended.
    signal.signal(signal.SIGINT, lambda *_: sys.exit(1))
    sys.unraisablehook = note_loss
    threading.Thread(target=wait, daemon=True).start()
