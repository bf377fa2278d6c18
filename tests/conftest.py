import dataclasses
import gc
import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)

import fljax  # noqa: E402
from fljax import data  # noqa: E402
from fljax.kernels.layout import for_any_device  # noqa: E402
from fljax.runtime import devices  # noqa: E402

collect_ignore = ["torch_side.py"]  # It runs in the environment of PyTorch.


def pytest_runtest_setup(item):
    is_quick = not item.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", is_quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_quick)  # For the commands that it starts.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FLJAX_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # As the commands do. Modules then share programs, although each releases its own.
    fljax.keep_compiled_programs()


@pytest.fixture(scope="module", autouse=True)
def release_programs():
    """Each compiled kernel holds memory mappings, and XLA crashes at Linux's limit of 65,530."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture(scope="session")
def digits():
    """600 training and 125 test digits."""
    (x, y), (x_test, y_test) = (digits := data.load("mnist_5k")).train, digits.test
    chosen = [row for start in range(0, 4000, 400) for row in range(start, start + 60)]
    return x[chosen], y[chosen], x_test[::8], y_test[::8]


@pytest.fixture(scope="session")
def tiny(digits):
    """Makes a quick experiment, with changes."""
    base = fljax.Experiment(
        data=digits,
        model="logistic",
        clients=8,
        clients_per_round=5,
        attackers=2,
        batch_size=16,
        rounds=3,
    )
    return lambda **changes: dataclasses.replace(base, **changes)


@pytest.fixture(scope="session")
def full_mnist():
    folder = Path(os.environ.get("FLJAX_MNIST", Path(__file__).parents[2] / "shared/data/mnist"))
    if not folder.is_dir():
        pytest.skip("set FLJAX_MNIST to a folder with the full MNIST files")
    return folder


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    """Takes every choice that fljax makes for an accelerator. Returns its bytes, all and used."""
    card = [80 * 10**9, 0]
    monkeypatch.setattr(devices, "memory", lambda _: tuple(card))
    with for_any_device(True):  # So that no program traced for a CPU is reused, or the reverse.
        yield card
