"""One run of a sweep, in the sweep's own process or on a worker of an executor."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import jax

from fljax import data
from fljax.engine import halves
from fljax.engine.experiment import Experiment, source_of
from fljax.engine.metrics import Metrics
from fljax.engine.plan import Plan
from fljax.engine.programs import release_rounds
from fljax.engine.simulation import Simulation
from fljax.runtime.compilation_cache import keep_compiled_programs
from fljax.runtime.options import Options
from fljax.storage import files
from fljax.storage.folder import SWEEP, RunFolder
from fljax.storage.identity import identify, identify_data, unequal
from fljax.study import pretraining
from fljax.study.runner import run_simulation
from fljax.study.single_run import Callback, Run
from fljax.study.sweeps.batches import train_together
from fljax.study.sweeps.planning import explain
from fljax.values import require

_PROGRAMS_BETWEEN_PURGES = 30  # Smaller programs, such as evaluation, are worth keeping for longer.
_MOST_TRAININGS = 6  # Programs of local training. Rules share one, but each backdoor has its own.


class Task(NamedTuple):
    """All that a process needs to train one run into the sweep's folder."""

    fields: dict[str, Any]
    identity: dict[str, str]
    options: Options
    sweep: Path
    folder: Path

    @property
    def shared(self) -> Path:
        """The folder of the sweep's pre-trained models."""
        return self.sweep / "pretrained"


class Parcel:
    """A task on its way to a worker. It can hold classes of the main script, and lambdas.

    It stays bytes until it is opened. Dask unpickles what it sends, in the sender's process too,
    and that would replace a plug-in's methods by copies with globals of their own.
    """

    def __init__(self, content: Task | bytes) -> None:
        self._content = content

    def __reduce__(self) -> Any:
        content = self._content
        return Parcel, (content if isinstance(content, bytes) else cloudpickle.dumps(content),)

    def open(self) -> Task:
        content = self._content
        return cloudpickle.loads(content) if isinstance(content, bytes) else content


@dataclasses.dataclass
class _Process:
    """What a process keeps from one run to the next."""

    id: int | None = None  # Of the process in which JAX started.
    programs: list[Any] = dataclasses.field(default_factory=list)  # Since the last purge.
    trainings: set[Any] = dataclasses.field(default_factory=set)
    datasets: dict[str, data.Dataset] = dataclasses.field(default_factory=dict)
    # Two runs at once on the same devices could each wait for the other's collectives.
    turn: Any = dataclasses.field(default_factory=threading.Lock)

    def switch_to(self, program: Any) -> None:
        if self.programs[-1:] == [program]:
            return
        if self.programs:
            release_rounds()
        if len(self.programs) == _PROGRAMS_BETWEEN_PURGES:
            self.programs.clear()
            jax.clear_caches()
        self.programs.append(program)

    def make_room_for(self, plan: Plan) -> None:
        self.switch_to(jax.tree.structure(plan))
        needed = {jax.tree.structure(halves.training_plan(plan))}
        self.trainings |= needed
        if len(self.trainings) > _MOST_TRAININGS:
            self.trainings = needed
            halves.run_training.clear_cache()  # type: ignore[attr-defined]


_PROCESS = _Process()


def note_start() -> None:
    """Records that JAX has started here, which a forked worker must find out."""
    _PROCESS.id = os.getpid()


def attempt(
    task: Task, dataset: Callable[[], data.Dataset], *, shown: bool, callback: Callback | None
) -> str | None:
    """Returns why the run failed, if it did."""
    try:
        simulation = _simulation(task, dataset())
        _PROCESS.make_room_for(simulation.plan)
        run_simulation(
            simulation,
            task.folder,
            progress=shown,
            callback=callback,
            shared=task.shared,
            identity=task.identity,
        )
    except files.StorageError:
        raise
    except Exception as error:  # A user's plug-in can raise anything.
        return explain(error)
    return None


def attempt_together(
    tasks: Sequence[Task],
    dataset: data.Dataset,
    callbacks: Sequence[Callback | None],
    *,
    shown: bool,
) -> str | None:
    """`attempt` for runs of one shape. A failure ends them all, with their rounds saved."""
    try:
        simulations, runs = [_simulation(task, dataset) for task in tasks], []
        _PROCESS.switch_to(simulations[0].shape)
        with contextlib.ExitStack() as stack:
            for task, simulation, callback in zip(tasks, simulations, callbacks, strict=True):
                stack.enter_context(files.locked(task.folder))
                folder = RunFolder(task.folder, task.identity, simulation.experiment.rounds)
                runs.append(Run(simulation, folder, shown, callback))
            pretrained = [pretraining.file_for(task.identity, task.shared) for task in tasks]
            train_together(runs, pretrained, shown=shown)
    except files.StorageError:
        raise
    except Exception as error:  # A user's plug-in can raise anything.
        return explain(error)
    return None


def _simulation(task: Task, dataset: data.Dataset) -> Simulation:
    simulation = Simulation(Experiment(**task.fields), dataset=dataset, **vars(task.options))
    changes = "; ".join(unequal(task.identity, identify(simulation)).values())
    require(not changes, f"Data or code differ from the sweep's: {changes}.")
    return simulation


def attempt_on_worker(parcel: Parcel, logs: bool, caches: bool) -> tuple[str | None, list[Metrics]]:
    """`attempt`, and if it `logs` the new rounds' metrics. `caches` keeps compiled programs."""
    require(
        _PROCESS.id in (None, os.getpid()),
        "JAX cannot run in a forked process. Give the executor "
        "mp_context=multiprocessing.get_context('spawn').",
    )
    task = parcel.open()
    require(
        (task.sweep / SWEEP).exists(),
        f"A worker cannot see {task.sweep}. Choose an --out on a disk that all machines share.",
    )

    def dataset() -> data.Dataset:
        if task.identity["data"] not in _PROCESS.datasets:
            loaded = data.load(*source_of(task.fields))
            _PROCESS.datasets = {identify_data(loaded): loaded}
        return next(iter(_PROCESS.datasets.values()))

    rows: list[Metrics] = []
    with _PROCESS.turn:
        note_start()
        if caches:
            keep_compiled_programs()
        return attempt(task, dataset, shown=False, callback=rows.append if logs else None), rows
