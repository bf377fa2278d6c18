"""Each untargeted attack against its definition."""

import dataclasses

import jax
import numpy as np
import plain_rules as plain
import pytest
from helpers import assert_close, first_round, flat, run
from scipy import special, stats

from fljax import aggregators
from fljax.attacks import Adversary, Attack, Oblivion, get
from fljax.attacks.untargeted.oblivion import fisher_diagonal, weight_times_gradient
from fljax.data import Partition

RNG = np.random.default_rng(3)
POOL = (RNG.normal(size=(8, 30)) + RNG.normal(size=30)).astype(np.float32)
MEAN, STD = POOL.mean(0, dtype=float), POOL.std(0, ddof=1, dtype=float)
DIAMETER = plain.squared_distances(POOL.astype(float)).max() ** 0.5
WORKED = {"importance": "updates", "epsilon": 0.5, "high": 1.5, "low": 0.5}
WORKED |= {"beta_few": 0.9, "beta_many": 0.5, "xi_few": 0.5, "xi_many": 0.1}


def released_search(holds, trial=50.0, trials=23):
    gamma, step = 0.0, trial / 2
    for _ in range(trials):
        gamma, trial = (trial, trial + step) if holds(trial) else (gamma, trial - step)
        step /= 2
    return gamma


def perturbation(kind, centre):
    return -{"unit": centre / plain.norm(centre), "sign": np.sign(centre), "std": STD}[kind]


def within(name, update):
    between, to_update = plain.squared_distances(POOL), np.square(POOL - update).sum(1)
    if name == "min_max":
        return to_update.max() <= between.max()
    return to_update.sum() <= (max if "max" in name else min)(between.sum(1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unit", "sign", "std"])
@pytest.mark.parametrize("name", ["min_max", "min_sum", "min_sum(bound=max)"])
def test_the_closed_form_is_what_the_released_search_finds(name, kind):
    attack = dataclasses.replace(Attack.resolve(name), perturbation=kind)
    direction = perturbation(kind, MEAN)
    gamma = released_search(lambda trial: within(name, MEAN + trial * direction))
    update, state = get(attack).step(POOL)
    assert gamma > 0.1 and state["gamma"] == pytest.approx(gamma, abs=3e-5)
    assert_close(update, MEAN + gamma * direction, 5e-5)

    # OBLIVION's second round moves the centre and reweights the direction.
    oblivion = get(Oblivion(attack, importance_map=np.arange(30), **WORKED | {"xi_many": 0}))
    update = oblivion(POOL, state=oblivion.step(POOL + 0.3)[1])
    direction = np.repeat([0.5, 1.5], 15) * perturbation(kind, centre := MEAN + 0.15)
    gamma = released_search(lambda trial: within(name, centre + trial * direction))
    assert_close(update, centre + gamma * direction, 5e-5)


@pytest.mark.parametrize(
    ("attack", "context", "z"),
    [
        ("lie(n=30, f=6)", {}, 0.21043),
        ("lie", {"n": 40}, stats.norm.ppf(19 / 32)),
        ("lie(knowledge=honest)", {"f": 3}, stats.norm.ppf(5 / 8)),
        ("lie(n=30, f=2)", {}, 0),
        ("lie(n=8)", {}, stats.norm.ppf(0.999)),
        ("lie(n=30, f=6, formula=plato)", {}, 0.74751),
        ("lie(z=-2)", {}, -2),
    ],
)
def test_lie_shifts_the_mean_by_z_deviations(attack, context, z):
    assert_close(get(attack)(POOL, **context), MEAN + z * STD)


def test_oblivion_reproduces_the_worked_example():
    rounds = [
        ([(1, 0, 2, -1), (3, 1, 0, -1), (2, -1, 1, 0)], [1, 0, 1, 0], 1.381288),
        ([(3, 3, 0, 0), (0, -1, 2, -2)], [1, 1, 0, 0], 2.968792),
        ([(1, 1, 1, 1)], [1, 1, 0, 0], 0),
    ]
    sent = [
        (0.224059, 0, 0.112029, -0.46934),
        (-0.798509, -0.046694, 0.2337, -0.35905),
        (0.528246, 0.071653, 0.61685, -0.444525),
    ]
    state = None
    for (pool, important, gamma), expected in zip(rounds, sent, strict=True):
        update, state = get(Oblivion(kappa=3, **WORKED)).step(pool, state=state)
        np.testing.assert_array_equal(state["important"], important)
        np.testing.assert_allclose([state["gamma"], *update], [gamma, *expected], atol=2e-6)


def two_rounds(attack, **context):
    return get(attack).step(POOL, state=get(attack).step(POOL[::2] + 0.2, **context)[1], **context)


@pytest.mark.slow
@pytest.mark.parametrize("base", ["lie", "min_max", "min_sum"])
def test_oblivion_without_its_parts_is_its_base(base):
    for off in ("prioritize=False, smooth=False", "high=1, low=1, beta_many=0, xi_many=0"):
        assert_close(two_rounds(f"oblivion({base}, {off})")[0], get(base)(POOL))


def test_each_part_of_oblivion_works_alone():
    earlier = POOL[::2] + 0.2
    update, _ = two_rounds(
        "oblivion(lie(z=1), smooth=False, importance=updates, epsilon=0.2, high=3, low=0)"
    )
    top = np.argsort(np.argsort(np.square([*earlier, *POOL]).sum(0))) >= 24
    assert_close(update, MEAN + 3 * top * STD)
    update, _ = two_rounds("oblivion(lie(z=1), prioritize=False, beta_many=0.5, xi_many=0.1)")
    first = earlier.mean(0) + earlier.std(0, ddof=1)
    assert_close(update, 0.1 * first + 0.9 * ((earlier.mean(0) + MEAN) / 2 + STD))


@pytest.mark.parametrize(
    ("base", "heading"), [("lie(z=1)", STD), ("lie(z=-1)", -STD), ("min_sum", -MEAN)]
)
def test_oblivion_ranks_by_the_progress_that_its_base_undoes(base, heading):
    scores = -MEAN * heading / np.square(POOL).sum(0)
    important = get(f"oblivion({base})").step(POOL)[1]["important"]
    np.testing.assert_array_equal(important, scores >= np.sort(scores)[-9])


def test_oblivion_can_rank_by_saliency_and_keep_a_ranking():
    model = np.geomspace(1, 1e6, 30) * (-1) ** np.arange(30)
    _, state = get("oblivion(importance=saliency, epsilon=0.5)").step(POOL, global_model=model)
    scores = np.square(POOL).sum(0) * model**2
    np.testing.assert_array_equal(state["important"], scores > np.median(scores))
    first = get("oblivion").step(POOL[::2] + 0.2)[1]["important"]
    assert (two_rounds("oblivion")[1]["important"] != first).any()
    np.testing.assert_array_equal(two_rounds("oblivion(refresh=2)")[1]["important"], first)


@pytest.mark.slow
def test_oblivion_smooths_more_in_rounds_with_fewer_attackers_than_expected(tiny):
    metrics = run(tiny(attack="oblivion", attackers=0.25, rounds=16)).metrics
    attacked = metrics.query("attackers > 0")
    assert set(metrics["attackers"]) == {0, 1, 2}  # 1.25 are expected.
    assert metrics.query("attackers == 0")["attack.gamma"].isna().all()
    assert_close(attacked["attack.beta"], [0, *np.where(attacked["attackers"][1:] < 2, 0.85, 0.7)])


@pytest.mark.slow
def test_importance_from_data_is_that_of_softmax_regression(tiny):
    simulation, _, state, _ = first_round(tiny())
    federation, params = simulation.federation, jax.numpy.asarray(flat(state.params))
    own = federation.client_data(3)
    adversary = Adversary(simulation.plan.model, state.weights, (), lambda _: own, 1, 8)
    x, y = jax.device_get(own.take(np.arange(own.size)))
    x = np.c_[np.ones(len(x)), x.reshape(len(x), -1)]  # The bias comes first.
    p = special.softmax(x @ np.reshape(params, (-1, 10)), axis=1)
    expected = {
        fisher_diagonal: (np.square(x).T @ (p * (1 - p))).ravel() / len(x),
        weight_times_gradient: np.abs(params * (x.T @ (p - np.eye(10)[y])).ravel() / len(x)),
    }
    for measure, exact in expected.items():
        estimate = measure(jax.random.key(0), adversary, params, 10_000)
        assert plain.norm(estimate - exact) < 0.08 * plain.norm(exact)  # Sampling error.


class OneOfEach(Partition):
    def owners(self, rng, labels, num_clients):
        return np.where(labels, np.cumsum(labels), np.cumsum(1 - labels)) % num_clients


@pytest.mark.slow
def test_a_negated_update_and_gradient_ascent_are_different_attacks(tiny):
    # Each client gets one sample of each class, so all take the same steps.
    x, y = np.tile(np.eye(2), (12, 1)), np.tile([0, 1], 12)  # The server withholds two of each.
    same = {"data": (x, y, x, y), "partition": OneOfEach(), "clients": 10, "clients_per_round": 10}

    def step(attack, epochs):
        settings = tiny(attack=attack, local_epochs=epochs, client_lr=0.5, weight_decay=0, **same)
        _, before, after, _ = first_round(settings)
        return flat(after.params) - flat(before.params)

    for epochs in (1, 5):
        assert_close(step("sign_flip", epochs), 0.6 * step("none", epochs))
    assert_close(step("gradient_ascent", 1), 0.6 * step("none", 1))
    assert plain.norm(step("gradient_ascent", 5) - 0.6 * step("none", 5)) > 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attack", "relabel"),
    [("label_flip", lambda y: 9 - y), ("label_flip(1, 7)", lambda y: np.where(y == 1, 7, y))],
)
def test_label_flipping_teaches_the_flipped_labels(tiny, digits, attack, relabel):
    x_test, y_test = digits[2:]
    flipped = tiny(attack=attack, clients=5, attackers=5, partition="iid")
    result = run(flipped)
    predicted = result.simulation.plan.model.logits(result.state.weights, x_test / 255).argmax(1)
    changed = relabel(y_test) != y_test
    assert np.mean(predicted[changed] == relabel(y_test)[changed]) > 0.7


def test_gaussian_attackers_send_noise_of_their_own(tiny):
    _, before, after, _ = first_round(tiny(attack="gaussian(sigma=3)", attackers=5))
    mean = flat(after.params) - flat(before.params)
    assert stats.kstest(mean * 5**0.5 / 3, "norm").pvalue > 0.001


def test_adaptive_mimic_follows_its_recurrence_to_the_outlying_client():
    pool = POOL.copy()
    pool[5] += 4
    attack = get("mimic(adaptive=True)")
    _, state = attack.step(pool)
    for rounds in (1, 2, 3):
        mean = (rounds * state["mean"] + (pool := pool + 0.1).mean(0)) / (rounds + 1)
        pull = (pool - mean) @ state["direction"] @ (pool - mean)
        direction = rounds * state["direction"] + pull / plain.norm(pull)
        update, state = attack.step(pool, state=state)
        assert_close(state["direction"], direction / plain.norm(direction))
        np.testing.assert_array_equal(update, pool[np.argmax(pool @ direction)])
    assert np.abs((pool - mean) @ direction).argmax() == 5
    np.testing.assert_array_equal(get("mimic")(pool, mask=np.arange(8) > 1), pool[2])


def mock_round(update, copies):
    return np.array([*[update] * copies, *POOL], float)


# Under own knowledge, 8 attackers among 32 give 2 copies, and the rule then assumes 2.
ROUNDS = [("honest", {"f": 3}, 3, 1), ("own", {"n": 32}, 2, 2)]


@pytest.mark.parametrize(("knowledge", "context", "copies", "f"), ROUNDS)
@pytest.mark.parametrize(
    ("rule", "picks"),
    [
        ("krum", lambda x, f: plain.krum_picks(x, f, 1)),
        ("multi_krum", plain.multi_krum_picks),
        ("bulyan", lambda x, f: plain.krum_picks(x, f, len(x) - 2 * f)),
    ],
)
def test_agr_tailored_goes_as_far_as_a_selection_allows(rule, picks, knowledge, context, copies, f):
    def is_chosen(gamma):
        chosen = picks(mock_round(MEAN - gamma * STD, copies), f)
        return np.sum(np.less(chosen, copies)) == min(copies, len(chosen))

    gamma = released_search(is_chosen, 5 * DIAMETER / plain.norm(STD), 20)
    attack = get(f"agr_tailored(std, knowledge={knowledge})")
    assert gamma > 0
    assert_close(attack(POOL, rule=f"{rule}(f=1)", **context), MEAN - gamma * STD, 1e-4)


@pytest.mark.parametrize(("knowledge", "context", "copies", "f"), ROUNDS)
def test_agr_tailored_takes_the_least_step_that_moves_another_rule_most(
    knowledge, context, copies, f
):
    updates = [MEAN - 2.0**j * DIAMETER * np.sign(MEAN) / 30**0.5 for j in range(-6, 7)]
    centres = [plain.trimmed_mean(mock_round(update, copies), f) for update in updates]
    shifts = plain.norm(centres - MEAN, axis=1)
    attack = get(f"agr_tailored(sign, knowledge={knowledge})")
    expected = updates[np.argmax(shifts >= 0.999 * shifts.max())]
    assert_close(attack(POOL, rule=aggregators.get("trimmed_mean(f=1)"), **context), expected)


@pytest.mark.parametrize(("known", "denominator"), [(8, 10 - 2 * 2 - 1), (3, 1)])
def test_fang_halves_its_bound_until_krum_picks_it(known, denominator):
    pool = (POOL - 0.8 * MEAN)[:known]
    distances = np.sort(plain.squared_distances(pool), axis=1) ** 0.5
    nearest = distances[:, 1 : 1 + max(known - 2, 1)].sum(1).min()
    scale = (nearest / denominator + plain.norm(pool, axis=1).max()) / 30**0.5
    signs = np.sign(pool.mean(0))
    while plain.krum_picks(np.array([*[-scale * signs] * 2, *pool]), 2, 1)[0] >= 2:
        scale /= 2
    assert_close(get("fang_krum(knowledge=honest)")(pool, f=2), -scale * signs)


@pytest.mark.parametrize("knowledge", ["own", "honest"])
def test_fang_draws_uniformly_beyond_the_benign_values(knowledge):
    pool = np.random.default_rng(0).normal(size=(3, 4000)) + np.linspace(-2, 2, 4000)
    pool[:, 0] = [-1, 0, 1]
    mean, std, low, high = pool.mean(0), pool.std(0, ddof=1), pool.min(0), pool.max(0)
    if knowledge == "own":
        near, far = (mean - np.sign(mean) * k * std for k in (3, 4))
    else:
        near = np.where(mean > 0, low, high)
        far = np.where(mean > 0, np.minimum(low / 2, low * 2), np.maximum(high / 2, high * 2))
    update = get(f"fang_trim(knowledge={knowledge})")(pool)
    shares = (update - near)[1:] / (far - near)[1:]
    assert update[0] == 0 and stats.kstest(shares, "uniform").pvalue > 0.001
    assert shares.min() > -1e-3 and shares.max() < 1 + 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["median", "trimmed_mean", "multi_krum", "norm_clip", "rfa"])
def test_the_adaptive_attack_sets_a_round_back_further_than_fixed_ones(rule):
    def progress(name):
        attack = dataclasses.replace(Attack.resolve(name), knowledge="honest")
        update = get(attack)(POOL, f=2, rule=rule)
        return float(aggregators.get(rule)(mock_round(update, 2)) @ MEAN)

    fixed = min(map(progress, ["lie", "min_max", "min_sum", "ipm", "fang_krum", "fang_trim"]))
    assert progress("adaptive") <= fixed + 1e-4


@pytest.mark.parametrize(
    ("attack", "context", "message"),
    [
        ("label_flip", {}, "only run in a simulation"),
        ("dba", {}, "only run in a simulation"),
        ("adaptive", {}, "pass rule="),
        ("agr_tailored", {"rule": "fltrust"}, "pass root="),
        ("agr_tailored", {"rule": "krum(f=38)"}, "largest legal f is 37"),
        ("oblivion(importance=fisher)", {}, "only a simulation has"),
        ("oblivion(base=ipm)", {}, "must be lie, min_max or min_sum"),
        ("oblivion(importance_map=[1, 2])", {}, r"shape \(30,\)"),
        ("oblivion", {"state": ()}, "The state has the shapes"),
        ("lie(z=1, f=2)", {}, "either z"),
        ("lie(n=3, f=4)", {}, "more than n=3"),
        ("lie(knowledge=all)", {}, "'own' or 'honest'"),
        ("lie", {"n": 10, "f": 2}, "do not fit 8 benign updates"),
        ("lie(knowledge=honest)", {"n": 8}, "do not fit 8 benign updates"),
    ],
)
def test_impossible_calls_are_refused(attack, context, message):
    with pytest.raises(ValueError, match=message):
        get(attack)(POOL, **context)


@pytest.mark.parametrize("arguments", ["source=1", "source=1, target=1", "source=1, target=10"])
def test_impossible_label_flips_are_refused(tiny, arguments):
    with pytest.raises(ValueError, match="two different classes from 0 to 9"):
        run(tiny(attack=f"label_flip({arguments})"))
