"""Whole runs with each model, rule, attack and defence."""

from pathlib import Path

import numpy as np

import fljax
from benchmarks import common, rounds, rules
from benchmarks.everything import doors
from benchmarks.everything.sizes import COLOUR, GREY, TABLE, Size
from fljax.attacks import Attack
from fljax.defenses import Defense
from fljax.study.presets import Fields

_MODELS = {
    **dict.fromkeys(("logistic", "mlp"), TABLE),
    **dict.fromkeys(("lenet5", "cnn", "benchmarks.own_model.Net"), GREY),
    **dict.fromkeys(("resnet18", "vgg11"), COLOUR),
}
# At their own budgets these would take minutes a round.
_REDUCED = {"a3fl": "(search_epochs=2)", "flip": "(goals=pairs, budget=0.02, epochs=1)"}
_REDUCED |= {"lin": "(server_steps=10, client_steps=10, epochs=1)"}


def models(size: Size, folder: Path, flops: float) -> None:
    doors.show("Model", *doors.HEAD, "a round, ms", "× PyTorch", "× pfl", "of the limit")
    with common.start_peer() as torch, common.start_peer("pfl_peer") as pfl:
        for name in doors.chosen(list(_MODELS)):
            fields: Fields = size.fields(folder, _MODELS[name]) | {"model": name}
            timing = doors.run(fields)
            simulation = fljax.Simulation(fljax.Experiment(**fields))
            params, theirs = simulation.init().params, []
            for peer in (torch, pfl):
                rounds.hand_over(peer, simulation, params)
                theirs.append(_peer_round(peer, simulation))
            work = torch.ask("operations", layout="contiguous")["check"]
            share = work * simulation.client_sizes.sum() / timing.round / flops
            ratios = [seconds / timing.round for seconds in theirs]
            doors.show(name, *timing.whole, 1e3 * timing.round, *ratios, f"{share:.0%}")


def _peer_round(peer: common.Peer, simulation: fljax.Simulation) -> float:
    """In the layout that is faster on the two largest clients, which also warm the peer up."""
    sizes, batch_size = simulation.client_sizes, simulation.experiment.batch_size

    def train(layout: str, clients: np.ndarray) -> float:
        request = {"rounds": [clients.tolist()], "batch_size": batch_size}
        return peer.ask("train", layout=layout, **request)["seconds"]

    few = np.argsort(sizes)[-2:]
    layout = min(common.LAYOUTS, key=lambda name: min(train(name, few) for _ in range(2)))
    return train(layout, np.flatnonzero(sizes))


def aggregators(size: Size, folder: Path) -> None:
    _each("aggregator", rules.every_rule(size.clients), size.fields(folder))


def attacks(size: Size, folder: Path) -> None:
    np.save(rare := folder / "rare.npy", np.random.default_rng(0).random((50, *GREY)))
    arguments = _REDUCED | {"edge_case": f"(file='{rare}')"}
    names = [name + arguments.get(name, "") for name in Attack.named if name != "sentence"]
    _each("attack", names, size.fields(folder))


def defenses(size: Size, folder: Path) -> None:
    _each("defense", [name + _REDUCED.get(name, "") for name in Defense.named], size.fields(folder))


def _each(field: str, spellings: list[str], fields: Fields) -> None:
    doors.show(f"--{field}, with lenet5", *doors.HEAD, "a round, ms")
    for spelling in doors.chosen(spellings):
        timing = doors.run(fields | {"model": "lenet5", field: spelling})
        doors.show(spelling, *timing.whole, 1e3 * timing.round)
