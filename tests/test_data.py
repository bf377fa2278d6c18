import gzip
import hashlib
import struct

import numpy as np
import pytest
from helpers import IDX_NAMES, write_idx

from fljax import data
from fljax.engine.federation import Federation


def test_embedded_mnist_has_a_stratified_split_with_no_overlap():
    digits = data.load("MNIST-5k")
    assert np.bincount(digits.train.labels).tolist() == [400] * 10
    assert np.bincount(digits.test.labels).tolist() == [100] * 10
    assert not {x.tobytes() for x in digits.train.inputs} & {
        x.tobytes() for x in digits.test.inputs
    }


def test_full_mnist_has_the_official_pixels_and_holds_the_embedded_sample(full_mnist):
    full, sample = data.load(full_mnist), data.load("mnist_5k")
    header = struct.pack(">4I", 2051, 60_000, 28, 28)
    digest = hashlib.md5(header + full.train.inputs.tobytes()).hexdigest()
    assert digest == "6bbc9ace898e44ae57da46a324031adb"
    labels = {x.tobytes(): y for x, y in zip(*full.train, strict=True)}
    for split in (sample.train, sample.test):
        assert all(labels[x.tobytes()] == y for x, y in zip(*split, strict=True))


@pytest.mark.parametrize(
    ("inside", "rename"),
    [
        ("", str),
        ("", "{}.gz".format),
        ("", lambda name: f"{name}.gz".upper()),
        ("", lambda name: name.replace("-idx", ".idx")),
        ("", lambda name: "my-" + name.replace("t10k", "test")),
        ("MNIST/raw", str),
    ],
)
def test_idx_folders_as_people_keep_them(tmp_path, digits, inside, rename):
    write_idx(tmp_path / inside, digits, [rename(name) for name in IDX_NAMES])
    (tmp_path / inside / f"._{IDX_NAMES[0]}").write_bytes(b"left by macOS")
    assert data.load(tmp_path).digest == data.load(digits).digest


def test_packed_and_unpacked_copies_may_lie_together(tmp_path, digits):
    write_idx(write_idx(tmp_path, digits), digits, [f"{name}.gz" for name in IDX_NAMES])
    assert data.load(tmp_path).digest == data.load(digits).digest


def test_emnist_is_turned_upright(tmp_path, digits):
    stored = [array.swapaxes(1, 2) if array.ndim > 1 else array for array in digits]
    write_idx(tmp_path, stored, [f"emnist-digits-{name}" for name in IDX_NAMES])
    assert data.load(tmp_path).digest == data.load(digits).digest


def test_two_data_sets_in_one_folder_are_ambiguous(tmp_path, digits):
    write_idx(tmp_path / "a", digits)
    write_idx(tmp_path / "b", [array[1:] for array in digits])
    with pytest.raises(ValueError, match="hold different training images"):
        data.load(tmp_path)


def test_a_changed_byte_in_a_packed_file_is_noticed(tmp_path, digits):
    write_idx(tmp_path, digits, [f"{name}.gz" for name in IDX_NAMES])
    file = tmp_path / f"{IDX_NAMES[0]}.gz"
    content = bytearray(gzip.compress(gzip.decompress(file.read_bytes()), compresslevel=0))
    content[1000] ^= 1
    file.write_bytes(content)
    with pytest.raises(ValueError, match="CRC"):
        data.load(tmp_path)


@pytest.mark.parametrize(
    "convert",
    [lambda x: x / 255, lambda x: x.astype(np.int64), lambda x: x[..., 0], np.ndarray.tolist],
)
def test_images_of_any_number_type_give_the_same_inputs(digits, convert):
    x, y, x_test, y_test = digits
    loaded = data.load((convert(x), y.astype(float), convert(x_test), y_test[:, None]))
    np.testing.assert_allclose(data.as_inputs(loaded.train.inputs), x / 255, atol=1e-7)
    np.testing.assert_array_equal(loaded.test.labels, y_test)


def test_black_and_white_images_stay_white(digits):
    x, y, x_test, y_test = digits
    loaded = data.load(((x > 99).astype(np.uint8), y, x_test > 99, y_test))
    assert (
        data.as_inputs(loaded.train.inputs).max() == data.as_inputs(loaded.test.inputs).max() == 1
    )


@pytest.mark.parametrize(
    ("index", "damage", "cause"),
    [
        (0, lambda x: x[:-1], "599 inputs but 600 labels"),
        (0, lambda x: x.astype(float), "run from 0.0 to 255.0"),
        (0, lambda x: x / 255 - 0.5, "normalize standardises them"),
        (0, lambda x: np.where(x == 255, np.nan, x / 255), "NaN"),
        (0, lambda x: x.transpose(0, 3, 1, 2), "Channels, at most 4, go last"),
        (0, lambda x: x.ravel(), "have shape"),
        (0, lambda x: [[1, 2], [3]], "not rectangular"),
        (1, lambda y: np.eye(10)[y] + 1, "one class number a sample"),
        (1, lambda y: y - 1, "whole numbers from 0"),
        (1, lambda y: y + 0.5, "whole numbers from 0"),
        (1, lambda y: np.char.add("c", y.astype(str)), "have no training sample"),
        (1, lambda y: y * 0, "Two classes"),
        (2, lambda x: x[:, 1:], "must be the same"),
        (2, lambda x: x[:0], "no empty axis"),
        (3, lambda y: y + 1, "test label 10"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(digits, index, damage, cause):
    arrays = [damage(array) if i == index else array for i, array in enumerate(digits)]
    with pytest.raises(ValueError, match=cause):
        data.load(arrays)


@pytest.mark.parametrize("alpha", [5e-324, 1e-9, 0.01, 0.5, 100, 1e30, None])
def test_every_sample_has_exactly_one_holder(tiny, digits, alpha):
    partition = data.IID() if alpha is None else data.Dirichlet(alpha)
    federation = Federation.build(
        data.load(digits), partition, tiny(clients=100, clients_per_round=3)
    )
    held = [*digits[0][federation.rows], *federation.root.inputs]
    assert sorted(map(bytes, held)) == sorted(map(bytes, digits[0]))
    assert np.bincount(federation.root.labels).tolist() == [10] * 10
    assert federation.sizes.sum() == 500 and federation.sizes.max() <= federation.capacity
    assert federation.sizes[federation.attackers].all()


def test_iid_shares_differ_by_at_most_one():
    owners = data.IID().owners(np.random.default_rng(0), np.zeros(103, int), 10)
    assert sorted(np.bincount(owners)) == [10] * 7 + [11] * 3


@pytest.mark.parametrize("alpha", [0.1, 0.5, 10])
def test_dirichlet_shares_have_the_variance_of_the_distribution(alpha):
    clients, labels = 10, np.repeat(np.arange(400), 1000)
    owners = data.Dirichlet(alpha).owners(np.random.default_rng(0), labels, clients)
    shares = np.bincount(labels * clients + owners, minlength=400 * clients) / 1000
    expected = (1 / clients) * (1 - 1 / clients) / (clients * alpha + 1)
    assert shares.var() == pytest.approx(expected, rel=0.1)
