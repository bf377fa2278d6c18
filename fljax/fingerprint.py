"""A hash of what a function computes, taken from its traced program.

That program holds every global, closure and file that the function read, as constants. It holds no
comment, and names and unused steps are left out.
"""

import contextlib
import contextvars
import dataclasses
import hashlib
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from fljax.kernels.layout import for_any_device

_NO_PART_OF_THE_RESULT = re.compile("name|.*(mesh|sharding|layout|debug_info).*")
_PRINTING = ("debug_callback", "debug_print")

# JAX keeps what it traced by the function's identity, so it misses a changed global. All that it
# keeps under `with version(value)` is found again only under an equal value.
version = jax.make_user_context(None)
_memory: contextvars.ContextVar[dict[Any, Any] | None] = contextvars.ContextVar("_", default=None)


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Functions with equal fingerprints can share a compiled program."""

    digest: str
    is_opaque: bool = False  # Whether its results come from Python code that is called as it runs.
    unique: str = ""  # A program that prints or calls back holds Python objects, so is not shared.


def of(function: Callable[..., Any], *arguments: Any) -> Fingerprint:
    """Traces the function afresh, on arguments of these shapes."""
    with version(uuid.uuid4()), for_any_device(True):
        program, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
    reader = _Reader()
    outputs = reader.read(program, _paths(arguments))
    calls = [name for name in reader.primitives if "callback" in name or name in _PRINTING]
    return Fingerprint(
        digest(*_paths(result), *outputs),
        is_opaque=any(name not in _PRINTING for name in calls),
        unique=uuid.uuid4().hex if calls else "",
    )


@contextlib.contextmanager
def unchanging() -> Iterator[None]:
    """Within this short block no plug-in is edited, so `once` need not trace any of them twice."""
    token = _memory.set({})
    try:
        yield
    finally:
        _memory.reset(token)


def once[R](key: Any, compute: Callable[[], R]) -> R:
    """`compute()`, or within `unchanging` what it gave for this key before."""
    memory = _memory.get()
    if memory is None:
        return compute()
    if key not in memory:
        memory[key] = compute()
    return memory[key]


def digest(*values: Any) -> str:
    """A hash of arrays and of plain values."""
    total = hashlib.sha256()
    for value in values:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if hasattr(value, "__array__") and hasattr(value, "shape"):
            array = np.asarray(value)
            total.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        else:
            total.update(f"{value!r};".encode())
    return total.hexdigest()[:16]


def _paths(tree: Any) -> list[str]:
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


class _Reader:
    """Names each value by a hash of the step that made it, so order and dead code do not count."""

    def __init__(self) -> None:
        self.primitives: set[str] = set()
        self._nested: dict[int, str] = {}

    def read(self, program: Any, inputs: Sequence[Any]) -> list[str]:
        """The names of the outputs, and then of the steps that write in place."""
        jaxpr, effects = getattr(program, "jaxpr", program), []
        constants = getattr(program, "consts", None) or range(len(jaxpr.constvars))
        given = zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True)
        names = {variable: digest(value, variable.aval.str_short()) for variable, value in given}

        def name(atom: Any) -> str:
            if isinstance(atom, Literal):
                return digest(np.asarray(atom.val), atom.aval.str_short())
            return names[atom]

        for step in jaxpr.eqns:
            self.primitives.add(step.primitive.name)
            params = {k: v for k, v in step.params.items() if not _NO_PART_OF_THE_RESULT.match(k)}
            made = digest(step.primitive.name, self._text(params), *map(name, step.invars))
            names |= {variable: f"{made}.{place}" for place, variable in enumerate(step.outvars)}
            if any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in step.invars):
                effects.append(made)
        return [*map(name, jaxpr.outvars), *effects]

    def _text(self, value: Any) -> str:
        if hasattr(value, "eqns"):
            if id(value) not in self._nested:
                inputs = range(-len(getattr(value, "jaxpr", value).invars), 0)
                self._nested[id(value)] = digest(*self.read(value, inputs))
            return self._nested[id(value)]
        if isinstance(value, Mapping):
            return self._text(sorted(value.items(), key=lambda item: str(item[0])))
        if isinstance(value, set | frozenset):
            return str(sorted(map(self._text, value)))
        if isinstance(value, tuple | list):
            return f"[{','.join(map(self._text, value))}]"
        if isinstance(value, np.ndarray | jax.Array):
            return digest(value)
        # The other functions here are rules for gradients, which count once they are applied.
        is_rule = hasattr(value, "call_wrapped") or (
            callable(value) and not isinstance(value, type)
        )
        return "" if is_rule else re.sub(r" at 0x\w+", "", repr(value))


class Versions:
    """Runs a user's code as it was when this object first saw arguments of those shapes."""

    def __init__(self) -> None:
        self._known: dict[Any, Fingerprint] = {}

    def run[R](self, program: Callable[..., R], *arguments: Any) -> R:
        leaves, structure = jax.tree.flatten(arguments)
        traced = {
            i: x for i, x in enumerate(leaves) if isinstance(x, float | np.ndarray | jax.Array)
        }
        key = (structure, *(jax.typeof(x) if i in traced else x for i, x in enumerate(leaves)))

        def with_leaves(given: dict[int, Any]) -> R:
            merged = [given.get(i, x) for i, x in enumerate(leaves)]
            return program(*jax.tree.unflatten(structure, merged))

        if key not in self._known:
            self._known[key] = of(with_leaves, jax.eval_shape(lambda x: x, traced))
        with version(self._known[key]):
            return program(*arguments)
