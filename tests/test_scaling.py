"""Devices, chunks, streaming and dispatches change only rounding, and what they cost in memory."""

import re
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import (
    METHODS,
    ONE_SHOT_RULES,
    abstract_state,
    assert_trained,
    first_round,
    flat,
    run,
    with_everyone,
    with_rare_inputs,
)

import fljax
from fljax import aggregators, archive, attacks
from fljax.engine.programs import run_round, run_rounds
from fljax.kernels.lanes import Lanes
from fljax.runtime import dispatch, memory


class Small(nn.Module):
    """Its 1,882 parameters divide by neither 3 nor 4."""

    @nn.compact
    def __call__(self, x, train):
        # A bias before BatchNorm has only rounding for a gradient, which Adam and signs magnify.
        x = nn.Dense(9, use_bias=False)(x[:, ::2, ::2].reshape(len(x), -1))
        return nn.Dense(10)(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))


def every_method():
    """Each rule, attack and defence at least once, in as few experiments as can be."""
    rules, attacks, defenses = METHODS["aggregator"], METHODS["attack"], METHODS["defense"]
    for number in range(max(map(len, METHODS.values()))):
        rule, attack = rules[number % len(rules)], attacks[number % len(attacks)]
        defense = defenses[number] if number < len(defenses) else "none"
        name = "-".join(spelling.partition("(")[0] for spelling in (rule, attack, defense))
        attack = with_rare_inputs(attack, (28, 28))
        yield pytest.param({"aggregator": rule, "attack": attack, "defense": defense}, id=name)


def eleven_clients(method):
    model = "logistic" if method.get("aggregator") == "dp_fedavg" else Small()  # No BatchNorm.
    return with_everyone({"model": model, "clients": 14, "clients_per_round": 11} | method)


def compiled(simulation):
    return run_round.lower(
        simulation.plan, simulation.federation, abstract_state(simulation)
    ).compile()


@pytest.mark.slow
@pytest.mark.parametrize("method", list(every_method()))
def test_each_method_gives_one_round_on_any_devices_resumes_and_holds_no_whole_matrix(tiny, method):
    """11 clients and 1,882 parameters divide by neither 3 nor 4, so the cases take turns."""
    count = 3 + METHODS["aggregator"].index(method["aggregator"]) % 2
    experiment = tiny(eval_every=3, **eleven_clients(method))
    _, before, alone, expected = first_round(experiment, devices=1)
    assert_trained(before, alone, expected)
    simulation, _, after, metrics = first_round(experiment, devices=count)
    np.testing.assert_allclose(flat(after.weights), flat(alone.weights), atol=2e-5)
    for name, column in metrics["clients"].items():
        np.testing.assert_allclose(column, expected["clients"][name], rtol=1e-3, atol=1e-6)
    for part in ("attack", "aggregator", "defense"):
        ours, theirs = (jax.tree.leaves(getattr(state, part)) for state in (after, alone))
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3)

    again = fljax.Simulation(experiment, devices=count)
    resumed, _ = again.step(again.restore(archive.flatten(after)))
    np.testing.assert_equal(archive.flatten(resumed), archive.flatten(simulation.step(after)[0]))

    width = simulation.plan.setup.num_params
    text = run_round.lower(simulation.plan, simulation.federation, after).compile().as_text()
    shapes = {tuple(map(int, s.split(","))) for s in re.findall(r"[fu]32\[([\d,]+)\]", text)}
    assert any(max(shape) >= width for shape in shapes)
    if method["aggregator"] == "fldetector":  # Its state is every client's last update.
        return
    assert not [s for s in shapes if width <= max(s) < width + 4 and np.prod(s) >= 11 * width]


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        {"aggregator": "median", "attack": "min_max"},
        {"aggregator": "multi_krum", "attack": "oblivion"},
        {"aggregator": "rfa", "attack": "adaptive"},
    ],
)
def test_update_memory_per_device_falls_as_devices_are_added(tiny, method):
    experiment = tiny(model="mlp", clients=60, clients_per_round=48, partition="iid", **method)
    simulations = [fljax.Simulation(experiment, devices=count) for count in (1, 2, 4)]
    matrix = 48 * simulations[0].plan.setup.num_params * 4
    one, two, four = (compiled(s).memory_analysis().temp_size_in_bytes for s in simulations)
    assert one > matrix > four and one > two > four


@pytest.mark.slow
@pytest.mark.parametrize("method", [*every_method(), {"model": "cnn"}, {"model": "resnet18"}])
def test_each_round_lowers_for_cuda_with_no_host_callback(tiny, method, as_if_on_a_gpu):
    experiment = tiny(**eleven_clients(method))
    simulation = fljax.Simulation(experiment, devices=2)
    assert simulation.plan.placement.chunk_size > 1 < simulation.plan.placement.rounds_at_once
    leaves, tree = jax.tree.flatten(
        (simulation.plan, simulation.federation, abstract_state(simulation), 3, np.zeros(32, int))
    )

    def program(*leaves):
        return jax.tree.leaves(run_rounds.__wrapped__(*jax.tree.unflatten(tree, leaves)))

    # Export refuses a callback, and any custom call that is not known to be stable.
    exported = jax.export.export(jax.jit(program), platforms=["cuda"])(*leaves)
    text = exported.mlir_module()
    assert exported.platforms == ("cuda",) and exported.nr_devices == 2
    called = set(re.findall(r"custom_call @([\w.]+)", text))
    assert "stablehlo.while" in text and not [n for n in called if re.search("callback|lapack", n)]


def products(program):
    return re.findall(r"stablehlo\.dot_general.*", program.as_text())


def test_rules_and_attacks_ask_for_exact_products(as_if_on_a_gpu):
    rows, found = jax.ShapeDtypeStruct((11, 50), jnp.float32), []
    for name in [x for x in METHODS["aggregator"] if x.partition("(")[0] in ONE_SHOT_RULES]:
        rule = aggregators.get(name)
        found += products(
            jax.jit(lambda x, rule=rule: rule(x, root=x[0], global_model=x[1])).lower(rows)
        )
    for name in ("lie", "min_max", "min_sum", "oblivion", "fang_krum", "mimic"):
        found += products(jax.jit(attacks.get(name)).lower(rows))
    assert len(found) > 50
    assert [line for line in found if "HIGHEST" not in line] == []


class Breaking(attacks.Attack):
    """The first attacker's model ends as NaN."""

    def after_local_step(self, client, step, params):
        return jax.tree.map(lambda x: jnp.where(client.rank == 0, jnp.nan, x), params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "chunk_size"),
    [
        (aggregators.FedAvg(), 1),
        (aggregators.WeakDP(tau=0.3), 2),
        pytest.param(aggregators.NormClip(tau=0.3), 1, marks=pytest.mark.slow),
        pytest.param(aggregators.CRFL(rho=2.0), 3, marks=pytest.mark.slow),
    ],
)
def test_streaming_equals_the_rule_on_all_rows(tiny, rule, chunk_size):
    by_rows = type("ByRows", (type(rule),), {})(**vars(rule))
    settings = {"attack": Breaking(), "model": Small(), "weighting": "samples", "rounds": 2}
    streamed, stacked = (
        run(tiny(aggregator=r, **settings), chunk_size=chunk_size) for r in (rule, by_rows)
    )
    assert streamed.simulation.plan.streams and not stacked.simulation.plan.streams
    assert streamed.clients["accepted"].sum() == 8 and streamed.clients["norm"].max() > 0.3
    np.testing.assert_allclose(flat(streamed.weights), flat(stacked.weights), atol=2e-6)
    pd.testing.assert_frame_equal(streamed.clients, stacked.clients, rtol=1e-4)


def test_streaming_keeps_no_updates(tiny):
    def needed(count):
        experiment = tiny(model="mlp", clients=200, clients_per_round=count, partition="iid")
        simulation = fljax.Simulation(experiment, devices=2)
        update = 4 * simulation.plan.setup.num_params
        return compiled(simulation).memory_analysis().temp_size_in_bytes / update

    assert needed(200) < needed(10) + 0.1 < 10


def test_updates_that_cannot_fit_are_refused_with_the_remedy_unless_they_stream(
    tiny, as_if_on_a_gpu
):
    as_if_on_a_gpu[0] = 10**9
    settings = {"model": "mlp", "clients": 200, "clients_per_round": 200, "partition": "iid"}
    with pytest.raises(
        ValueError, match=r"about 3\.5 GB .* has 1\.0 GB\. Lower clients_per_round, or add"
    ):
        fljax.Simulation(tiny(aggregator="median", **settings), devices=1)
    assert fljax.Simulation(tiny(aggregator="median", **settings), devices=4)
    assert fljax.Simulation(tiny(**settings), devices=1).plan.streams


def test_the_chunk_follows_free_memory_unless_runs_must_repeat(tiny, as_if_on_a_gpu, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")

    def chunk(in_use, **options):
        as_if_on_a_gpu[1] = in_use
        experiment = tiny(
            model="cnn", clients=300, clients_per_round=300, partition="iid", batch_size=64
        )
        return fljax.Simulation(experiment, devices=1, **options).plan.placement.chunk_size

    assert chunk(0) == 300 > chunk(76 * 10**9) > chunk(80 * 10**9) == 1
    assert chunk(76 * 10**9, deterministic=True) == 300
    assert chunk(76 * 10**9, chunk_size=77) == 77


@pytest.mark.slow
def test_a_chunk_that_was_estimated_too_large_is_halved(tiny, as_if_on_a_gpu, monkeypatch):
    monkeypatch.setattr(memory, "chunk_size", lambda *_: 4)
    monkeypatch.setattr(memory, "lanes", lambda *_: Lanes())
    experiment = tiny(model="mlp", clients_per_round=4, eval_every=2)
    options = {"devices": 1, "rounds_per_dispatch": 1}
    wide = compiled(fljax.Simulation(experiment, **options)).memory_analysis()
    as_if_on_a_gpu[0] = wide.argument_size_in_bytes + wide.temp_size_in_bytes - 1
    assert not first_round(experiment, **options)[3]["diverged"]
    with pytest.raises(ValueError, match="Lower batch_size, chunk_size"):
        first_round(experiment, chunk_size=4, **options)


def test_lanes_follow_the_clients_sizes_and_tests_and_snapshots_the_need(tiny, as_if_on_a_gpu):
    def placement(**fields):
        sizes = {"clients": 20, "batch_size": 1, "model": "mlp"}
        return fljax.Simulation(tiny(**sizes | fields), devices=1).plan.placement

    even, uneven = placement(partition="iid"), placement(partition="dirichlet(0.1)", eval_every=8)
    assert even.lanes.share == 1 > 0.5 >= uneven.lanes.share
    assert (even.snapshots, uneven.snapshots) == (32, 5)
    as_if_on_a_gpu[1] = 77 * 10**9
    assert placement().test_block < even.test_block and placement().runs_at_once < even.runs_at_once


def without_seconds(result):
    return result.metrics.drop(columns="seconds")


@pytest.mark.slow
def test_many_rounds_in_a_dispatch_give_the_same_rows(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "_SECONDS_AT_ONCE", 1e9)
    settings = {"attack": "neurotoxin(epochs=1)", "pretrain_rounds": 6, "eval_every": 2}
    single, seen = run(tiny(rounds=11, **settings)), []
    run(tiny(rounds=7, **settings), rounds_per_dispatch=4, out=tmp_path, callback=seen.append)
    many = run(
        tiny(rounds=11, **settings), rounds_per_dispatch=4, out=tmp_path, callback=seen.append
    )
    assert [row["round"] for row in seen] == list(range(1, 12))
    assert many.metrics.groupby("seconds", sort=False).size().tolist() == [1, 4, 2, 1, 3]
    pd.testing.assert_frame_equal(without_seconds(many), without_seconds(single), rtol=1e-5)
    pd.testing.assert_frame_equal(many.clients, single.clients, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e12, 1e19], ids=["in evaluation", "in training"])
def test_a_dispatch_ends_where_the_run_diverges(tiny, scale, monkeypatch):
    monkeypatch.setattr(dispatch, "_SECONDS_AT_ONCE", 1e9)
    attack = {"attack": "gaussian(1e10)", "schedule": "continuous(start=3)"}
    experiment = tiny(model=Small(), server_lr=scale, client_lr=1 / scale, rounds=9, **attack)
    single, many = (run(experiment, rounds_per_dispatch=count) for count in (1, 8))
    assert 3 <= many.summary["diverged_at"] == single.summary["diverged_at"] == many.state.round < 9


@pytest.mark.slow
def test_the_accelerators_formulations_agree_with_the_cpus(tiny, request, monkeypatch):
    experiment = tiny(model="lenet5", attack="dba(epochs=1)", defense="stamping(steps=2)", rounds=2)
    expected = run(experiment)
    jax.clear_caches()
    request.getfixturevalue("as_if_on_a_gpu")
    monkeypatch.setattr(memory, "_SMALL_STEP", 1)
    result = run(experiment)
    placement = result.simulation.plan.placement
    assert placement.chunk_size == 3 > placement.lanes.width(3)
    np.testing.assert_allclose(flat(result.params), flat(expected.params), atol=1e-5)


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize("model", [Small(), "lenet5"])
def test_bfloat16_is_close_to_float32_and_keeps_weights_in_float32(tiny, digits, model):
    small = [x[::6, 6:22, 6:22] if x.ndim > 1 else x[::6] for x in digits]
    settings = {"data": small, "model": model, "batch_size": 32, "eval_every": 2, "client_lr": 0.01}
    _, before, exact, _ = first_round(tiny(**settings))
    simulation, _, rounded, _ = first_round(tiny(precision="bfloat16", **settings))
    assert {leaf.dtype for leaf in jax.tree.leaves(rounded.weights)} == {np.dtype("float32")}
    step, error = (flat(state.weights) - flat(exact.weights) for state in (before, rounded))
    assert 1e-4 < np.linalg.norm(error) / np.linalg.norm(step) < 0.1
    assert simulation.flags()["precision"] == "bfloat16"


LONG_ROUND = """
import os, fljax
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
os.environ.pop("PJRT_NPROC", None)
fields = dict(partition="iid", clients_per_round=2, attackers=0, rounds=1, batch_size=16)
for epochs in (1, 60):
    fljax.run(fljax.Experiment(**fields, local_epochs=epochs), devices=2, progress=False)
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.skipif(sys.platform != "linux", reason="It chooses its cores as Linux does.")
def test_memory_does_not_grow_during_a_long_round_on_every_core():
    done = subprocess.run([sys.executable, "-c", LONG_ROUND], capture_output=True, check=True)
    short, long = map(int, done.stdout.split())
    assert long - short < 150_000  # Kilobytes. It is about 600,000 if XLA has no thread to spare.


def test_deterministic_sets_the_flag_before_jax_starts_and_is_refused_after(tiny, as_if_on_a_gpu):
    program = (
        "import os, fljax; experiment = fljax.Experiment(model='logistic');"
        "fljax.Simulation(experiment, deterministic=True);"
        "print(os.environ['XLA_FLAGS'])"
    )
    flags = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert "--xla_gpu_deterministic_ops=true" in flags
    jax.devices()
    with pytest.raises(ValueError, match="too late for deterministic"):
        fljax.Simulation(tiny(), deterministic=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "defense", ["flip(budget=0.02, epochs=1, goals=pairs)", "lin(server_steps=3, client_steps=3)"]
)
def test_inversions_in_lanes_agree_with_the_cpus(tiny, defense, request):
    """A batch of 64 has more pairs than one block of the inverter."""
    experiment = tiny(defense=defense, clients=4, clients_per_round=3, attackers=0, eval_every=2)
    expected = first_round(experiment, devices=1)[2]
    request.getfixturevalue("as_if_on_a_gpu")
    after = first_round(experiment, devices=1)[2]
    np.testing.assert_allclose(flat(after.params), flat(expected.params), atol=1e-4)
