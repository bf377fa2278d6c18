import dataclasses
import gc
import os
import signal
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)

import fljax  # noqa: E402
from fljax import data  # noqa: E402
from fljax.kernels.layout import for_any_device  # noqa: E402
from fljax.runtime import devices  # noqa: E402

collect_ignore = ["torch_side.py"]  # It runs in the environment of PyTorch.


_MAPPINGS = Path("/proc/self/maps")
gc.set_threshold(100_000)  # Tracing makes many objects, and few of them are garbage.


def release_programs():
    jax.clear_caches()
    gc.collect()


def pytest_runtest_setup(item):
    is_quick = not item.get_closest_marker("optimised")
    if is_quick != jax.config.read("jax_disable_most_optimizations"):
        release_programs()  # JAX would reuse them, whichever way they were compiled.
    jax.config.update("jax_disable_most_optimizations", is_quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_quick)  # For the commands that it starts.


def pytest_runtest_makereport(call):
    """Each compiled kernel holds memory mappings, and XLA crashes at Linux's limit of 65,530."""
    if call.duration > 0.2 and _MAPPINGS.exists() and _MAPPINGS.read_bytes().count(b"\n") > 25_000:
        release_programs()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, worker_id):
    """One for all workers, so that they share programs as the commands do."""
    base = tmp_path_factory.getbasetemp()
    os.environ["FLJAX_CACHE"] = str((base if worker_id == "master" else base.parent) / "cache")
    fljax.keep_compiled_programs()


@pytest.fixture(autouse=True)
def heed_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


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
