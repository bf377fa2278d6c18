"""What is particular to each rule: its formula, its state, and the faults seen elsewhere."""

import json
from pathlib import Path

import jax
import numpy as np
import plain_rules as plain
import pytest
from helpers import assert_close, flat, run
from scipy import stats

import fljax
from fljax import aggregators
from fljax.aggregators import get

RNG = np.random.default_rng(5)
X = (RNG.normal(size=(13, 21)) * RNG.uniform(0.5, 2, (13, 1)) + 0.5).astype(np.float32)
X[[2, 7]] = 1 - 3 * X[[2, 7]]
WEIGHTS, VECTOR = RNG.integers(1, 9, 13), RNG.normal(size=21).astype(np.float32) + 1
BYZFL = json.loads((Path(__file__).parent / "byzfl_outputs.json").read_text())


def weighted(x):
    return np.average(x, axis=0, weights=WEIGHTS)


FORMULAS = {
    "fedavg": weighted,
    "median": lambda x: np.median(x, axis=0),
    "trimmed_mean(f=3)": lambda x: plain.trimmed_mean(x, 3),
    "trimmed_mean": lambda x: plain.trimmed_mean(x, 2),
    "meamed(f=3)": lambda x: plain.near_median(x, 10),
    "krum(f=3)": lambda x: x[plain.krum_picks(x, 3, 1)[0]],
    "multi_krum(f=3)": lambda x: x[plain.multi_krum_picks(x, 3)].mean(0),
    "multi_krum(f=3, iterative=True)": lambda x: x[plain.krum_picks(x, 3, 5)].mean(0),
    "bulyan(f=2)": lambda x: plain.near_median(x[plain.krum_picks(x, 2, 9)], 5),
    "bulyan(f=2, base=trimmed_mean)": lambda x: plain.bulyan_of_trimmed_means(x, 2),
    "rfa": lambda x: plain.rfa(x, WEIGHTS),
    "robust_lr(theta=5)": lambda x: plain.robust_lr(x, WEIGHTS, 5),
    "norm_clip": lambda x: weighted(plain.clip(x, np.median(plain.norm(x, axis=1)))),
    "weak_dp(tau=inf, sigma=0)": weighted,
    "centered_clip(tau=4, iters=3)": lambda x: plain.centered_clip(x, 0, 4, 3),
    "crfl(rho=2, base=median)": lambda x: plain.clip([VECTOR + np.median(x, 0)], 2)[0] - VECTOR,
    "dnc(f=2, c=1.5)": lambda x: plain.dnc(x, 3),
    "caf(f=3)": lambda x: plain.caf(x, 3),
    "mda(f=3)": lambda x: plain.best_subset(x, 3, lambda s: plain.squared_distances(s).max()),
    "smea(f=2)": lambda x: plain.best_subset(x, 2, lambda s: plain.top_direction(s, None)[0]),
    "monna(f=3, idx=4)": lambda x: plain.nnm(x, 3)[4],
    "fltrust": lambda x: plain.fltrust(x, VECTOR),
    "foolsgold": lambda x: plain.foolsgold_rates(x) @ x / len(x),
    "afa(xi=1)": lambda x: np.average(
        x[good := plain.afa_good(x + VECTOR, WEIGHTS, 1)], axis=0, weights=WEIGHTS[good]
    ),
    "afa(xi=1, cosine_on=updates)": lambda x: np.average(
        x[good := plain.afa_good(x, WEIGHTS, 1)], axis=0, weights=WEIGHTS[good]
    ),
    "flame(noise=0)": lambda x: plain.flame(x, VECTOR),
    "nnm(f=3)": lambda x: plain.nnm(x, 3),
    "arc(f=3)": lambda x: plain.arc(x, 3),
    "chain(arc(f=3), fedavg)": lambda x: weighted(plain.arc(x, 3)),
    "chain(arc, nnm(f=3), fedavg)": lambda x: plain.nnm(plain.arc(x, 3), 3).mean(0),
    "chain(nnm(f=3), trimmed_mean)": lambda x: plain.trimmed_mean(plain.nnm(x, 3), 3),
    "chain(nnm, crfl(rho=inf, base=trimmed_mean(f=4)))": lambda x: plain.trimmed_mean(
        plain.nnm(x, 4), 4
    ),
}


@pytest.mark.parametrize("rule", FORMULAS)
def test_rules_follow_their_formulas(rule):
    got = get(rule)(X, weights=WEIGHTS, root=VECTOR, global_model=VECTOR)
    assert_close(got, FORMULAS[rule](X.astype(float)))


@pytest.mark.parametrize("case", BYZFL["cases"], ids=lambda case: case["rule"])
def test_rules_agree_with_byzfl(case):
    assert_close(get(case["rule"])(BYZFL["inputs"][case["input"]]), case["expected"])


@pytest.mark.parametrize("rule", ["median", "trimmed_mean", "meamed", "bulyan", "krum", "rfa"])
@pytest.mark.parametrize("poison", [-1e3, 1e12])
def test_a_robust_rule_stays_among_the_honest_rows(rule, poison):
    x = X.copy()
    x[[2, 7]] = poison
    honest = np.delete(X, [2, 7], axis=0)
    assert np.all((honest.min(0) <= (got := get(rule)(x))) & (got <= honest.max(0)))


@pytest.mark.parametrize("rule", ["krum(f=3)", "multi_krum(f=3)", "dnc(f=2)", "smea(f=2)"])
def test_a_large_common_part_does_not_change_who_is_chosen(rule):
    shifted = get(rule).step(100 + X / 100)[0]
    np.testing.assert_array_equal(shifted.accepted, get(rule).step(X)[0].accepted)


def test_caf_ends_and_filters_behind_a_huge_row():
    x = X.copy()
    x[2], x[7] = 1e7, 100
    weights = get("caf(f=2)").step(x)[0].weight
    assert weights[2] == 0 and weights[7] < 1e-3


def test_ties_go_to_the_lowest_row():
    x = np.array([[5.0], [1], [1], [1], [-3]])
    np.testing.assert_array_equal(get("krum(f=1)").step(x)[0].accepted, [0, 1, 0, 0, 0])
    assert get("meamed(f=1)")(x) == 0  # 5 and −3 are equally far, and the lower side counts.


def test_bulyan_without_ties_does_not_depend_on_the_order():
    assert_close(get("bulyan(f=3)")(X[::-1]), get("bulyan(f=3)")(X))


def test_a_coordinate_rule_reports_each_rows_mean_coefficient():
    x = np.array([[0.0, 0], [1, 0], [2, 0], [9, 0]])
    weights = get("median").step(x)[0].weight
    assert_close(weights, (np.array([0, 1 / 2, 1 / 2, 0]) + 1 / 4) / 2)


def test_masking_lowers_f_to_the_limit_for_that_round():
    aggregate, _ = get("bulyan(f=3)").step(X, mask=np.arange(13) < 6)
    assert aggregate.f == 1
    assert_close(aggregate.params, get("bulyan(f=1)")(X[:6]))


def test_flame_clips_to_the_median_norm_of_all_uploads():
    x = np.array([[1, 0.001], [2, 0], [3, -0.001], [-10, 0], [-20, 0]])
    aggregate, _ = get("flame(noise=0, cosine_on=updates)").step(x)
    np.testing.assert_array_equal(aggregate.accepted, [1, 1, 1, 0, 0])
    assert aggregate.params[0] == pytest.approx(2)  # A bound of 2 would give 5/3.


@pytest.mark.parametrize(
    ("noisy", "quiet", "deviation"),
    [("weak_dp", "norm_clip", 0.002), ("flame(noise=0.01)", "flame(noise=0)", 0.01 * 100)],
)
def test_noise_is_normal_with_the_stated_deviation(noisy, quiet, deviation):
    x = np.ones((3, 10_000))
    noise, other = (get(noisy)(x, key=jax.random.key(seed)) - get(quiet)(x) for seed in (1, 2))
    assert stats.kstest(noise / deviation, "norm").pvalue > 0.001
    assert abs(np.corrcoef(noise, other)[0, 1]) < 0.05


def test_dnc_draws_different_coordinates_and_keeps_who_survives_every_draw():
    x = np.random.default_rng(0).normal(size=(10, 40))
    x[3, :20] += 50
    x[6, 20:] += 50
    once, often = (get(f"dnc(f=1, sub_dim=3, iters={n})").step(x)[0].accepted for n in (1, 30))
    assert once.sum() == 9 and not often[3] and not often[6]


def test_buckets_are_random_groups_with_a_shorter_last_one():
    groups = [np.asarray(get("bucketing(s=3)")(np.eye(7), key=jax.random.key(s))) for s in (0, 1)]
    for mixing in groups:
        np.testing.assert_array_equal((mixing > 0).sum(axis=1), [3, 3, 1])
        np.testing.assert_array_equal((mixing > 0).sum(axis=0), 1)
        assert_close(mixing.sum(axis=1), np.ones(3))
    assert not np.array_equal(*groups)


def test_centered_clipping_starts_from_its_last_aggregate_and_keeps_it_in_an_empty_round():
    rule = get("centered_clip(tau=1)")
    first, state = rule.step(X)
    _, state = rule.step(np.full_like(X, np.nan), state=state)
    assert_close(rule(X, state=state), plain.centered_clip(X, np.asarray(first.params), 1, 1))


def test_foolsgold_history_follows_the_client_id():
    rule = get("foolsgold")
    _, state = rule.step(X[:3], clients=[0, 1, 2], num_clients=6)
    state = jax.device_get(state)  # As if it had been stored and loaded.
    second, state = rule.step(X[3:6], clients=[2, 3, 4], num_clients=6, state=state)
    history = np.array([X[0], X[1], X[2] + X[3], X[4], X[5], 0 * X[0]])
    assert_close(state["history"], history)
    assert_close(second.weight, plain.foolsgold_rates(history[2:5]) / 3)


def test_foolsgold_remembers_only_the_last_layer_of_a_model(tiny):
    result = run(tiny(aggregator="foolsgold", rounds=1))
    start, history = result.simulation.init().params, result.state.aggregator["history"]
    step = result.params["Dense_0"]["kernel"] - start["Dense_0"]["kernel"]
    assert history.shape == (8, 7840)
    assert_close(
        result.clients["weight"] @ history[result.clients["client"].to_numpy()], flat(step)
    )
    assert len(fljax.models.Model.resolve("cnn", (28, 28, 1), 10).last_layer) == 5000


@pytest.mark.parametrize("bad", [-1.0, np.nan])
def test_afa_blocks_a_client_for_good_after_six_rejections(bad):
    rule, state, ids = get("afa"), None, np.arange(9, -1, -1)
    honest = np.ones((10, 4))
    attacked = honest * np.where(ids == 2, bad, 1)[:, None]
    for rejections in range(1, 7):
        _, state = rule.step(attacked, state=state, clients=ids, num_clients=11)
        assert state["blocked"].sum() == state["blocked"][2] == (rejections == 6)
    aggregate, state = rule.step(honest, state=state, clients=ids, num_clients=11)
    np.testing.assert_array_equal(aggregate.accepted, ids != 2)
    np.testing.assert_array_equal(state["alpha"], [10, 10, 3, *[10] * 7, 3])
    np.testing.assert_array_equal(state["beta"], [3, 3, 9, *[3] * 8])


def test_crfl_clips_before_evaluation_and_perturbs_after_it(tiny):
    def models(rule):
        simulation = fljax.Simulation(tiny(aggregator=rule, client_lr=1e-12), devices=2)
        states = [simulation.init()]
        for _ in range(2):
            states.append(simulation.step(states[-1])[0])
        return [flat(state.params) for state in states]

    start, first, second = models("crfl(rho=inf, start=1e9)")
    assert_close(first, start)
    assert np.std(second - first) == pytest.approx(0.01, rel=0.05)
    ramped = models("crfl(rho=inf, start=0.5)")
    assert_close(np.linalg.norm(ramped[1:], axis=1), [0.6, 0.7])
    assert_close(np.linalg.norm(models("crfl")[2]), np.linalg.norm(start))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("chain(bucketing(s=2), bulyan(f=6))", "with 15 updates.* largest legal f is 3"),
        ("chain(nnm(f=15), trimmed_mean)", "largest legal f is 14"),
        ("chain(nnm(f=15), crfl(base=trimmed_mean))", "largest legal f is 14"),
        ("chain(nnm, arc, median)", "arc goes first"),
        ("chain(nnm, foolsgold)", "cannot precede"),
        ("chain(bucketing, crfl(base=afa))", "cannot precede"),
        ("chain(median, krum)", "and then one rule"),
        ("chain(arc, nnm)", "and then one rule"),
        ("chain", "and then one rule"),
        ("mda(f=7)", "subsets.* largest legal f is 6"),
        ("smea(f=5)", "subsets.* largest legal f is 4"),
        ("dnc(f=20, c=1.5)", "largest legal f is 19"),
        ("krum(f=28)", "largest legal f is 27"),
        ("trimmed_mean(f=15)", "largest legal f is 14"),
        ("multi_krum(f=14, iterative=True)", "largest legal f is 13"),
        ("bulyan(f=8)", "largest legal f is 7"),
        ("nnm(f=30)", "largest legal f is 29"),
        ("robust_lr", "theta"),
        ("robust_lr(theta=31)", "largest legal theta is 30"),
        ("rfa(init=median)", "init must be"),
        ("fltrust", "pass root="),
        ("chain(nnm, crfl)", "pass global_model="),
    ],
)
def test_impossible_rules_are_refused(rule, message):
    with pytest.raises(ValueError, match=message):
        get(rule)(np.ones((30, 2)))


@pytest.mark.parametrize(
    ("updates", "context", "message"),
    [
        (np.ones(3), {}, r"\[clients, values\]"),
        (np.ones((0, 3)), {}, "no empty axis"),
        ([[1, 2], [3]], {}, "rectangular"),
        ([["1", "2"]], {}, "real numbers"),
        (np.ones((2, 2), complex), {}, "real numbers"),
        (np.ones((10_001, 1)), {}, "limit is 10,000"),
        (np.ones((2, 2)), {"weights": [1, 2, 3]}, r"shape \(2,\)"),
        (np.ones((2, 2)), {"weights": [1, -1]}, "weights must be from 0"),
        (np.ones((2, 2)), {"weights": [1, np.nan]}, "weights must be from 0"),
        (np.ones((2, 2)), {"mask": [0, 2]}, "True or False"),
        (np.ones((2, 2)), {"clients": [0, 2]}, "num_clients"),
        (np.ones((2, 2)), {"clients": [1, 1]}, "different ids"),
        (np.ones((2, 2)), {"f": 1}, "go in its spelling"),
        (np.ones((2, 2)), {"center": [1, 2, 3]}, r"center must have the shape \(2,\)"),
        (np.ones((2, 2)), {"state": {"center": np.ones(3)}}, "The state has the shapes"),
    ],
)
def test_bad_arrays_are_refused(updates, context, message):
    with pytest.raises(ValueError, match=message):
        get("centered_clip")(updates, **context)


def test_any_real_array_serves_and_64_bit_mode_changes_nothing():
    rule, whole = get(aggregators.chain(aggregators.NNM(f=1), "rfa")), np.round(4 * X)
    expected = rule(whole)
    forms = [whole.astype(int), whole.tolist(), list(jax.numpy.asarray(whole, "bfloat16"))]
    for form in [*forms, np.asfortranarray(whole, float)]:
        np.testing.assert_array_equal(rule(form), expected)
    with jax.enable_x64():
        np.testing.assert_array_equal(rule(whole.astype(float)), expected)
        assert_close(jax.jit(rule)(whole.astype(float)), expected)
