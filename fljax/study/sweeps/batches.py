"""Runs of a sweep that train at once, in one program. Each keeps its own folder."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from fljax.engine.together import Together
from fljax.study import interruption
from fljax.study.progress import Progress
from fljax.study.save_timer import SaveTimer
from fljax.study.single_run import Run
from fljax.study.sweeps.planning import Job


def batches_of(jobs: Sequence[Job], most: int | None) -> list[list[Job]]:
    """Divides the jobs that can train together evenly. None leaves the size to their devices."""
    groups: dict[object, list[Job]] = {}
    for job in jobs:
        groups.setdefault((job.shape, job.identity["data"]), []).append(job)
    batches = []
    for group in groups.values():
        count = -(-len(group) // (most or min(job.runs_at_once for job in group)))
        size = -(-len(group) // count)
        batches += [group[start : start + size] for start in range(0, len(group), size)]
    return batches


def train_together(runs: Sequence[Run], pretrained: Sequence[Path | None], *, shown: bool) -> None:
    """`Run.to_end` for each. One that ends early is saved at once, and the others go on."""
    together, timer = Together([run.simulation for run in runs]), SaveTimer()
    live: dict[int, Run] = {}
    with ExitStack() as stack:

        def end_if_done(place: int) -> None:
            if not live[place].left:
                live.pop(place).end()

        def has_unsaved_rounds() -> bool:
            return any(run.has_unsaved_rounds() for run in live.values())

        for place, (run, file) in enumerate(zip(runs, pretrained, strict=True)):
            if not run.open():
                stack.enter_context(run.saved_if_interrupted())
                run.start(file)
                live[place] = run
                end_if_done(place)
        total = runs[0].simulation.experiment.rounds
        done = total - max((run.left for run in live.values()), default=0)
        progress = stack.enter_context(Progress("Round", total, done=done, shown=shown))
        check = stack.enter_context(interruption.deferred(has_unsaved_rounds))
        while live:
            states = {place: run.state for place, run in live.items() if run.state}
            stepped = together.steps(states, min(run.left for run in live.values()))
            for place, (state, rounds) in stepped.items():
                live[place].add(state, rounds)
            for place in stepped:
                end_if_done(place)
            for _ in range(max(len(rounds) for _, rounds in stepped.values())):
                progress.advance()
            if timer.is_due:
                with timer.saving():
                    for run in live.values():
                        run.save("running")
            check()
