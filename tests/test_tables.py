"""Tables as people save them."""

import numpy as np
import pytest

import fljax
from fljax import data

NAMES = np.array(["ant", "bee", "fly, big"])
LABELS = np.arange(30) % 3
FEATURES = np.random.default_rng(0).normal(size=(30, 3)).round(2) + np.array([0, 5, 0.005])


def lines(separator=",", labels=None, header=("label", "a", "b", "c"), place=0):
    rows = [[f"{x:.3f}" for x in row] for row in FEATURES]
    for row, label in zip(rows, LABELS if labels is None else labels, strict=True):
        row.insert(place, f'"{label}"' if "," in str(label) else str(label))
    return [separator.join(row) for row in [header] * bool(header) + rows]


def load(tmp_path, rows, label="", newline="\n", encoding="utf-8"):
    (tmp_path / "table.csv").write_bytes(newline.join([*rows, ""]).encode(encoding))
    return data.load(tmp_path / "table.csv", label)


SAVED = {
    "plain": (lines(), {}),
    "no header": (lines(header=()), {}),
    "tabs": (lines("\t"), {}),
    "spaces": (lines("  "), {}),
    "decimal commas": ([line.replace(".", ",") for line in lines(";")], {}),
    "Windows": (lines(), {"newline": "\r\n", "encoding": "utf-8-sig"}),
    "padded cells": (lines(" , "), {}),
    "title": (["Survey 2024,,,", "", "Exported today", *lines()], {}),
    "empty rows": ([*lines()[:5], "", ",,,", *lines()[5:], ",,,"], {}),
    "trailing separator": ([line + "," for line in lines()], {}),
    "index": ([f"{i - 1 if i else ''},{line}" for i, line in enumerate(lines())], {}),
    "numbered columns": (lines(header="0123"), {}),
    "label in the middle": (lines(header=("a", "b", " LABEL", "c"), place=2), {}),
    "named label": (lines(header=("a", "b", "c", "Kind"), place=3), {"label": "kind"}),
    "last column": (lines(header=(), place=3), {"label": "-1"}),
    "labels from 1": (lines(labels=LABELS + 1.0), {}),
    "labels past 9": (lines(labels=LABELS + 8), {}),
    "odd spaces": (
        [*lines(labels=NAMES[LABELS])[:-1], lines(labels=["fly,\xa0big "] * 30)[-1]],
        {},
    ),
    "text labels": (lines(labels=NAMES[LABELS]), {}),
    "text labels and no header": (lines(labels=NAMES[LABELS], header=()), {}),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_data(tmp_path, way):
    dataset = load(tmp_path, SAVED[way][0], **SAVED[way][1])
    np.testing.assert_allclose(
        np.r_[dataset.train.inputs, dataset.test.inputs], FEATURES, atol=1e-6
    )
    np.testing.assert_array_equal(np.r_[dataset.train.labels, dataset.test.labels], LABELS)


def with_line(number, text):
    return [*lines()[: number - 1], text, *lines()[number:]]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (with_line(7, "1,2,NaN,4"), {}, "line 7 has 'NaN' in 'b'"),
        (with_line(7, "1,2,,4"), {}, "line 7 has nothing in 'b'"),
        (with_line(2, "1,?,?,?"), {}, "line 2 has"),
        (with_line(31, "1,2"), {}, "line 31 has nothing in 'b'"),
        (with_line(7, "1,2,3,4,5"), {}, "Expected 4 fields"),
        (with_line(7, ",2,3,4"), {}, "line 7 has nothing in 'label'"),
        (with_line(7, "x,2,3,4"), {}, "holds numbers, but also 'x'"),
        ([*lines(labels=NAMES[LABELS]), "Total,1,2,3"], {}, "is a total"),
        ([*lines(labels=NAMES[LABELS]), "Ant,1,2,3"], {}, "only in letter case"),
        (lines(header="abcd", place=3), {}, "which is no class.*--label"),
        (lines(labels=range(30)), {}, "30 different values.*--label"),
        (lines(), {"label": "labl"}, "Did you mean label"),
        (lines(header=("label", "a", "a", "b")), {}, "repeats a"),
        (lines(), {"encoding": "utf-16"}, "not UTF-8"),
        (["y;a", *["1;2,500", "0;3,250"] * 10], {}, "decimals or thousands"),
        ([], {}, "is empty"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, rows, options, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, rows, **options)


def test_a_test_table_is_matched_by_column_name_and_label(tmp_path):
    (tmp_path / "train.csv").write_text("\n".join(lines(labels=NAMES[LABELS])))
    (tmp_path / "test.csv").write_text("c,b,label,a\n3,2,bee,1\n")
    test = data.load(tmp_path).test
    assert test.inputs.tolist() == [[1, 2, 3]] and test.labels.tolist() == [1]
    (tmp_path / "test.csv").write_text("c,d,label,a\n3,2,bee,1\n")
    with pytest.raises(ValueError, match=r"has the columns \['b', 'd'\]"):
        data.load(tmp_path)


SITES = np.array(["St Mary", "10", "North"])[np.arange(30) // 10]


def with_sites(rows, sites=SITES, separator=","):
    return [separator.join(pair) for pair in zip(["Site", *sites], rows, strict=True)]


def load_sites(tmp_path, rows, column="site", label=""):
    (tmp_path / "table.csv").write_text("\n".join(rows))
    return data.load(tmp_path / "table.csv", label, column)


@pytest.mark.parametrize(
    ("rows", "column"),
    [
        (with_sites(lines()), "site"),
        (with_sites(lines(header=("kind", "a", "b", "c"))), "SITE"),
        (["Survey", "", *with_sites(lines(" ; "), separator=" ; ")], "site"),
        (with_sites(lines())[1:], "1"),
    ],
)
def test_a_column_gives_each_row_its_client_and_is_no_feature(tmp_path, rows, column):
    dataset = load_sites(tmp_path, rows, column)
    np.testing.assert_allclose(dataset.train.inputs, FEATURES[:27], atol=1e-6)
    np.testing.assert_array_equal(dataset.train.labels, LABELS[:27])
    np.testing.assert_array_equal(dataset.owners, [2] * 10 + [0] * 10 + [1] * 7)


@pytest.mark.parametrize(
    ("sites", "options", "message"),
    [
        (SITES, {"column": "sites"}, "no column 'sites'.*Did you mean site"),
        (SITES, {"label": "site"}, "cannot be the same column"),
        (SITES, {"column": ""}, "Name it with --label or --client_column"),
        ([*SITES[:-1], ""], {}, "line 31 has nothing in 'site', where a client is needed"),
        ([*SITES[:-1], "Total"], {}, "its last row is a total"),
        ([*SITES[:-1], "north"], {}, "differ only in letter case"),
    ],
)
def test_doubtful_clients_are_refused(tmp_path, sites, options, message):
    sites = [site.replace("10", "East") for site in sites]
    with pytest.raises(ValueError, match=message):
        load_sites(tmp_path, with_sites(lines(), sites), **options)


def test_a_run_follows_the_column_and_loads_with_it(tmp_path):
    (file := tmp_path / "table.csv").write_text("\n".join(with_sites(lines())))
    fields = {"model": "logistic", "clients_per_round": 2, "attackers": 0, "rounds": 1}
    experiment = fljax.Experiment(data=file, client_column="site", partition="natural", **fields)
    fljax.run(experiment, out=tmp_path / "run", progress=False)
    assert len(fljax.load(tmp_path / "run").simulation.client_sizes) == 3
    with pytest.raises(ValueError, match="client_column='site' names a column of a table"):
        data.load("mnist_5k", client_column="site")
