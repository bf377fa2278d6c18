"""A sweep of 5 attacks × 5 rules × 3 seeds, from a cold start to its report, beside ByzFL."""

import collections
import itertools
import resource
import time
from collections.abc import Sequence
from typing import Any

import jax
import pandas as pd
import psutil
from absl import app, flags, logging

import fljax
from benchmarks import common

ROUNDS = flags.DEFINE_integer("rounds", fljax.Experiment.rounds, "Of each run.", lower_bound=1)
PEER_ROUNDS = flags.DEFINE_integer(
    "peer_rounds",
    None,
    "That ByzFL runs of each cell's first seed; its time is scaled. Default: all.",
)

_ATTACKS = {
    "none": "NoAttack",
    "sign_flip": "SignFlipping",
    "ipm": "InnerProductManipulation",
    "lie": "ALittleIsEnough",
    "mimic": "Mimic",
}
_RULES = {
    "fedavg": "Average",
    "median": "Median",
    "trimmed_mean": "TrMean",
    "multi_krum": "MultiKrum",
    "rfa(iters=3)": "GeometricMedian",
}
_ATTACKERS = 2
_PROGRAMS = ("run_round", "run_training", "run_closing", "score", "initial_state")


def time_peer(peer: common.Peer, experiment: fljax.Experiment, runs: pd.DataFrame) -> float:
    """ByzFL's seconds for as many rounds as the sweep ran, on the same clients."""
    simulation = fljax.Simulation(experiment)
    table, test = simulation.federation, simulation.dataset.test
    arrays = {"images": table.store.inputs, "labels": table.store.labels, "rows": table.rows}
    arrays |= {"sizes": table.sizes, "test_images": test.inputs, "test_labels": test.labels}
    peer.load(simulation.plan.model, simulation.init().params, **arrays)
    seconds, count = 0.0, PEER_ROUNDS.value or ROUNDS.value
    firsts = runs[runs["seed"] == 0].set_index(["attack", "aggregator"])["folder"]
    timed = 0
    for attack, rule in itertools.product(_ATTACKS, _RULES):
        ours = fljax.load(peer.folder / "sweep" / firsts[attack, rule])
        rounds = [
            [group["client"][group["attacker"] == role].tolist() for role in (0, 1)]
            for _, group in ours.clients.groupby("round")
        ][:count]
        names = {"attack": _ATTACKS[attack], "rule": _RULES[rule], "f": _ATTACKERS}
        answer = peer.ask("run", rounds=rounds, **names)
        seconds, timed = seconds + answer["seconds"], timed + len(rounds)
        if (attack, rule) == ("none", "fedavg"):  # Only the order of the batches differs.
            assert abs(answer["check"] - ours.metrics["accuracy"][len(rounds) - 1]) < 0.15
    return (
        seconds
        / timed
        * sum(len(fljax.load(peer.folder / "sweep" / f).metrics) for f in runs["folder"])
    )


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # Writing a PDF logs every font table.
    spent: dict[str, float] = collections.defaultdict(float)
    memory = {}

    def note_time(event: str, duration_secs: float, **names: Any) -> None:
        # Tracing is logged for inner functions too, which their callers' times include.
        if "trace" not in event or names["fun_name"] in _PROGRAMS:
            spent[event] += duration_secs

    def note_memory(run: dict[str, Any], metrics: Any) -> None:
        if metrics["round"] == 1:
            memory[tuple(run.values())] = psutil.Process().memory_info().rss >> 20

    jax.monitoring.register_event_duration_secs_listener(note_time)
    experiment = fljax.Experiment(attackers=_ATTACKERS, rounds=ROUNDS.value)
    with common.start_peer("sweep_peer") as peer:
        times, out = [], peer.folder / "sweep"
        axes: dict[str, Any] = {"attack": list(_ATTACKS), "aggregator": list(_RULES), "seeds": 3}
        for callback in (note_memory, lambda *_: print("The repeat trained.")):
            started = time.perf_counter()
            fljax.sweep(experiment, **axes, out=out, progress=False, callback=callback)
            times.append((time.perf_counter() - started, sum(spent.values())))
        (ours, compiling), repeat = times[0], times[1][0]
        runs, peaks = pd.read_csv(out / "runs.csv"), list(memory.values())
        thirds = [max(peaks[first : first + 25]) for first in (0, 25, 50)]
        print(
            f"{runs['status'].value_counts().to_dict()}: {ours:.0f} s, repeated in {repeat:.0f} s."
        )
        print(f"Tracing and compiling: {compiling:.0f} s, {100 * compiling / ours:.0f} %.")
        print(f"Most memory in each third of the runs: {thirds} MB.", flush=True)
        theirs = time_peer(peer, experiment, runs)
        print(f"ByzFL: {theirs:.0f} s, {theirs / ours:.2f}×.")
        print(common.describe(peer, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))


if __name__ == "__main__":
    app.run(main)
