"""Weights as a PyTorch `state_dict` has them: other names, and kernels the other way round."""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fljax.models.adapter import Layer, Weights
from fljax.models.model import Model
from fljax.values import SettingError, require, some

Arrays = Mapping[str, np.ndarray]

_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}
_NAMES |= {"mean": "running_mean", "var": "running_var"}
_COUNTER = "num_batches_tracked"  # It has no effect under BatchNorm's usual momentum.
_PREFIXES = {"conv": "conv", "dense": "fc", "norm": "bn"}
_ORDINALS = {"first": "1", "second": "2", "third": "3"}
_MOST_ORDERS, _MOST_TRIALS = 16, 10**4


class _Entry(NamedTuple):
    """One of our arrays."""

    name: str  # As in `params/Dense_0/kernel`.
    axes: tuple[int, ...]  # Transposes it into PyTorch's.
    shape: tuple[int, ...]  # PyTorch's.


def is_torch(arrays: Arrays) -> bool:
    return any(re.search(r"(^|[./])weight$", name) for name in arrays) and not any(
        name.endswith("kernel") for name in arrays
    )


def read(model: Model, theirs: Arrays, *, is_ordered: bool) -> dict[str, np.ndarray]:
    """A `state_dict` under our names and in our layout.

    Args:
        is_ordered: Whether it is still in the order in which its layers were defined.
    """
    theirs = {name.replace("/", "."): x for name, x in theirs.items()}
    ours, rows, arrays = _layers(model), _row_orders(model), {}
    for layer, name in _match(model, theirs, is_ordered).items():
        for key, entry in ours[layer].items():
            array = theirs[_joined(name, key)].transpose(np.argsort(entry.axes).tolist())
            arrays[entry.name] = array[rows[entry.name]] if entry.name in rows else array
    return arrays


def write(model: Model, arrays: Arrays, like: Arrays | None, *, is_ordered: bool) -> Arrays:
    """The inverse of `read`, with the names of `like` or else the usual ones."""
    ours, rows, theirs = _layers(model), _row_orders(model), {}
    names = _match(model, like, is_ordered) if like else _usual_names(model)
    for layer, name in names.items():
        for key, entry in ours[layer].items():
            array = arrays[entry.name]
            array = array[np.argsort(rows[entry.name])] if entry.name in rows else array
            theirs[_joined(name, key)] = np.ascontiguousarray(array.transpose(entry.axes))
        if "running_mean" in ours[layer]:
            theirs[_joined(name, _COUNTER)] = np.zeros((), np.int64)
    return theirs


def _joined(layer: str, key: str) -> str:
    return f"{layer}.{key}" if layer else key


def _layers(model: Model) -> dict[str, dict[str, _Entry]]:
    """Our layers in the order in which they run, each with its arrays by PyTorch's names."""
    layers: dict[str, dict[str, _Entry]] = {layer.name: {} for layer in model.layers}
    known = set(layers)
    for path, leaf in jax.tree.leaves_with_path(model.shapes):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        *home, key = name.split("/")[1 if name.startswith("params") else 2 :]
        layer, axes = "/".join(home), tuple(range(leaf.ndim))
        if key == "kernel":
            require(layer in known, f"The layer {layer} is neither dense nor a plain convolution.")
            axes = (*axes[:-3:-1], *axes[:-2])
        entry = _Entry(name, axes, tuple(leaf.shape[axis] for axis in axes))
        layers.setdefault(layer, {})[_NAMES.get(key, key)] = entry
    return {name: entries for name, entries in layers.items() if entries}


def _usual_names(model: Model) -> dict[str, str]:
    ours = _layers(model)
    if model.fingerprint:  # A user's names serve best.
        return {name: name.replace("/", ".") for name in ours}
    if hasattr(model.module, "torch_names"):
        return dict(zip(ours, model.module.torch_names(), strict=True))
    counts: Any = collections.defaultdict(lambda: itertools.count(1))
    layers = (layer for layer in model.layers if layer.name in ours)
    return {name: f"{_PREFIXES[kind]}{next(counts[kind])}" for kind, name, _ in layers}


def _match(model: Model, arrays: Arrays, is_ordered: bool) -> dict[str, str]:
    """For each of our layers, the name of theirs."""
    theirs: dict[str, Any] = {}
    for name, array in arrays.items():
        layer, _, key = name.rpartition(".")
        if key != _COUNTER:
            theirs.setdefault(layer, {})[key] = array.shape
    wanted = {
        name: {key: entry.shape for key, entry in x.items()} for name, x in _layers(model).items()
    }
    dotted = {name: name.replace("/", ".") for name in wanted}
    if {dotted[name]: shapes for name, shapes in wanted.items()} == theirs:
        return dotted
    _require_same_layers(wanted, theirs)
    orders = list(itertools.islice(_orders(theirs, list(wanted.values())), _MOST_ORDERS))
    if is_ordered or len(orders) < _MOST_ORDERS:  # Else those not seen may be as good.
        blocks = _blocks(list(_usual_names(model).values()))
        orders = [order for order in orders if _blocks(order) == blocks] or orders
    require(orders, "it has the right layers, but its names put them in another order.")
    if orders[1:] and not is_ordered:
        pair = next(pair for pair in zip(*orders, strict=True) if len(set(pair)) > 1)
        raise SettingError(
            f"nothing tells which of {pair[0]} and {pair[1]} runs first. Number them, or keep "
            "their order with numpy.savez(file, **state_dict)."
        )
    return dict(zip(wanted, orders[0], strict=True))


def _require_same_layers(wanted: dict[str, Any], theirs: dict[str, Any]) -> None:
    def described(layers: dict[str, Any]) -> list[str]:
        return [f"{name} {shapes}" for name, shapes in layers.items()]

    spare, missing = dict(theirs), {}
    for name, shapes in wanted.items():
        match = next((other for other in spare if spare[other] == shapes), None)
        if match is None:
            missing[name] = shapes
        else:
            del spare[match]
    require(
        not (spare or missing),
        f"It has nothing for: {some(described(missing))}. It has in excess: "
        f"{some(described(spare))}.",
    )


def _orders(theirs: dict[str, Any], wanted: list[Any]) -> Iterator[list[str]]:
    """The orders of their layers that give the wanted shapes, and that their names allow.

    A safetensors file sorts its names. But a block runs in one piece, and `conv1` before `conv2`.
    """
    paths = {name: tuple(name.split(".")) for name in theirs}
    trials = itertools.count()

    def may_follow(last: tuple[str, ...], path: tuple[str, ...], left: list[str]) -> bool:
        inside = max(_shared(last, paths[other]) for other in left)
        return _shared(last, path) == inside and not any(_is_before(paths[x], path) for x in left)

    stack: list[list[str]] = [[]]
    while stack:
        require(next(trials) < _MOST_TRIALS, "its names tell too little about its layers' order.")
        if len(order := stack.pop()) == len(wanted):
            yield order
            continue
        left = [name for name in theirs if name not in order]
        last = paths[order[-1]] if order else ()
        fitting = (name for name in reversed(left) if theirs[name] == wanted[len(order)])
        stack += [[*order, name] for name in fitting if may_follow(last, paths[name], left)]


def _blocks(names: list[str]) -> list[int]:
    """The lengths of the runs of layers that share a parent."""
    return [len(list(run)) for _, run in itertools.groupby(names, lambda x: x.rpartition(".")[0])]


def _shared(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _is_before(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Whether the paths part at one word with two numbers, and the first has the lower."""
    depth = _shared(first, second)
    if depth == min(len(first), len(second)):
        return False
    words = [_ORDINALS.get(path[depth], path[depth]) for path in (first, second)]
    numbers = [[int(digits) for digits in re.findall(r"\d+", word)] for word in words]
    return len({re.sub(r"\d+", "0", word) for word in words}) == 1 and numbers[0] < numbers[1]


def _row_orders(model: Model) -> dict[str, np.ndarray]:
    """For a dense kernel that gets a flattened map, PyTorch's number of each of our rows.

    PyTorch flattens channel by channel. Most modules here go pixel by pixel, but not all.
    """
    orders, source, channels = {}, None, model.input_shape[-1] * (len(model.input_shape) == 3)
    for layer in model.layers:
        kernel = "/".join(filter(None, ("params", layer.name, "kernel")))
        if layer.kind == "conv":
            source, channels = layer, _layers(model)[layer.name]["weight"].shape[0]
        elif layer.kind == "norm" and len(layer.inputs) > 2:
            source = layer
        elif layer.kind == "dense":
            width = layer.inputs[-1]
            if 1 < channels < width and not width % channels:
                by_pixel = np.arange(width).reshape(channels, -1).T.ravel()
                reached = np.flatnonzero(_reach_of_first_channel(model, source, layer))
                if np.array_equal(reached, np.arange(0, width, channels)):
                    orders[kernel] = by_pixel
                else:
                    require(
                        np.array_equal(reached, np.arange(width // channels)),
                        f"nothing tells in which order {layer.name} gets its channels.",
                    )
            channels = 0
    return orders


def _reach_of_first_channel(model: Model, source: Layer | None, dense: Layer) -> jax.Array:
    """Which inputs of the dense layer turn NaN, if that channel of the source or the image is."""

    def spoil(x: jax.Array) -> jax.Array:
        return jnp.zeros_like(x).at[..., 0].set(jnp.nan)

    def reach() -> jax.Array:
        seen = {}

        def watch(layer: Layer) -> Any:
            seen[layer.name] = layer.inputs
            return spoil if source and layer.name == source.name else None

        weights = Weights(*jax.tree.map(jnp.ones_like, model.shapes))
        blank = jnp.zeros_like(model.task.inputs(1))
        model.plain_logits(weights, blank if source else spoil(blank), watch)
        return jnp.isnan(seen[dense.name][0])

    return jax.jit(reach)()
