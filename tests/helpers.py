import gzip
import struct

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import fljax

IDX_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


def flat(tree):
    return np.asarray(ravel_pytree(jax.device_get(tree))[0])


def run(experiment, **options):
    return fljax.run(experiment, **{"progress": False, "devices": 2, **options})


def first_round(experiment, **options):
    """The simulation, the states before and after round 1, and that round's metrics."""
    simulation = fljax.Simulation(experiment, **{"devices": 2, **options})
    before = simulation.init()
    return simulation, before, *simulation.step(before)


def idx_bytes(array):
    array = np.asarray(array, np.uint8)
    array = array[..., 0] if array.ndim == 4 else array
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, arrays, names=IDX_NAMES):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(names, arrays, strict=True):
        content = idx_bytes(array)
        (folder / name).write_bytes(
            gzip.compress(content) if name.lower().endswith(".gz") else content
        )
    return folder
