"""Figures by class and by client, scores, kept updates and the split."""

import json

import numpy as np
import pytest
from helpers import flat, run
from scipy import stats

import fljax


@pytest.fixture(scope="module")
def stored(tiny, tmp_path_factory):
    fields = {"attack": "sign_flip(1.5)", "aggregator": "multi_krum(f=1)", "rounds": 4}
    folder = tmp_path_factory.mktemp("run")
    run(tiny(**fields), out=folder, keep_updates=2)
    return fljax.load(folder, data=tiny().data)


def test_the_figures_by_class_and_client_follow_from_the_predictions(stored, digits):
    predicted, y = stored.predict(digits[2]).argmax(axis=1), digits[3]
    counts = np.histogram2d(y, predicted, np.arange(11))[0]
    recall, f1 = (
        np.diag(counts) / counts.sum(1),
        2 * np.diag(counts) / (counts.sum(0) + counts.sum(1)),
    )
    assert stored.summary["balanced_accuracy"] == pytest.approx(recall.mean())
    assert stored.summary["macro_f1"] == pytest.approx(f1.mean())
    split = stored.simulation.split
    expected = [recall[digits[1][split.of(client)]].mean() for client in range(8)]
    np.testing.assert_allclose(stored.client_accuracy["accuracy"], expected)
    assert (split.owners[split.root] == -1).all() and (split.owners[split.of(3)] == 3).all()
    assert set(stored.clients.query("attacker == 1")["client"]) == set(split.attackers)


def test_the_auc_is_that_of_the_scores(stored):
    honest, attackers = (group["score"] for _, group in stored.clients.groupby("attacker"))
    wins = stats.mannwhitneyu(attackers, honest).statistic
    assert stored.summary["detection_auc"] == pytest.approx(wins / len(honest) / len(attackers))
    worst = stored.clients.loc[stored.clients.groupby("round")["score"].idxmax()]
    assert not worst["accepted"].any()


def test_kept_updates_are_what_the_rule_got(stored):
    files = sorted((stored.folder / "updates").iterdir())
    assert [file.name for file in files] == ["round-00002.npz", "round-00004.npz"]
    kept, rows = np.load(files[1]), stored.clients.query("round == 4")
    np.testing.assert_allclose(np.linalg.norm(kept["updates"], axis=1), rows["norm"], rtol=1e-5)
    np.testing.assert_array_equal(kept["client"], rows["client"])
    assert kept["names"].tolist() == ["Dense_0/bias", "Dense_0/kernel"]
    assert kept["sizes"].sum() == len(flat(stored.params))
    with pytest.warns(UserWarning, match="not all their updates"):
        run(stored.simulation.experiment, out=stored.folder, keep_updates=1)
    with pytest.raises(ValueError, match="keep_updates must be a whole number"):
        run(stored.simulation.experiment, out=stored.folder, keep_updates=0)


@pytest.mark.parametrize("rule", ["krum", "bulyan", "monna", "dnc", "fltrust", "flame", "afa"])
def test_an_outlier_gets_the_highest_score(rule):
    rows = (
        np.random.default_rng(0).normal(1, 0.1, (9, 50))
        * np.where(np.arange(9) == 4, -3, 1)[:, None]
    )
    spelt = f"chain(arc, {rule})" if rule == "krum" else rule
    assert fljax.aggregators.get(spelt).step(rows, root=np.ones(50))[0].score.argmax() == 4


def test_clients_with_test_samples_are_measured_on_those(tiny, tmp_path):
    rng, sizes = np.random.default_rng(0), {"train": 40, "test": 10}
    data = {}
    for split, size in sizes.items():
        users = ["c", "a", "b"] if split == "train" else ["b", "stranger", "c"]
        data[split] = {
            u: {"x": rng.normal(size=(size, 3)).tolist(), "y": [0, 1] * (size // 2)} for u in users
        }
        content = {"users": users, "num_samples": [size] * 3, "user_data": data[split]}
        (tmp_path / f"{split}.json").write_text(json.dumps(content))
    with pytest.warns(UserWarning, match="a file may be missing"):
        result = run(tiny(data=tmp_path, partition="natural", clients_per_round=3, rounds=1))
    own = [data["test"][user] for user in "bc"]
    expected = [np.mean(result.predict(x["x"]).argmax(axis=1) == x["y"]) for x in own]
    table = result.client_accuracy
    assert table["test_samples"].tolist() == [0, 10, 10] and table["accuracy"].notna().all()
    np.testing.assert_allclose(table["accuracy"][1:], expected)
