"""Checks a user's value against a type annotation, which may carry bounds."""

import dataclasses
import difflib
import math
import numbers
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal


class SettingError(ValueError):
    """A user's mistake. The command prints it without a traceback and exits with status 2."""


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The closed range of a number, as `Annotated` metadata."""

    low: float
    high: float
    wording: str


_LARGEST_INT = 10**9  # Counts are int32 on the device.
_LARGEST_FLOAT = 1e30

Count = Annotated[int, Bounds(1, _LARGEST_INT, "a whole number from 1 to 10^9")]
Index = Annotated[int, Bounds(0, _LARGEST_INT, "a whole number from 0 to 10^9")]
Share = Annotated[float, Bounds(0, 1, "a number from 0 to 1")]
Positive = Annotated[float, Bounds(math.ulp(0), _LARGEST_FLOAT, "a number above 0, up to 1e30")]
NonNegative = Annotated[float, Bounds(0, _LARGEST_FLOAT, "a number from 0 to 1e30")]
Real = Annotated[float, Bounds(-_LARGEST_FLOAT, _LARGEST_FLOAT, "a number from -1e30 to 1e30")]
Portion = Annotated[float, Bounds(math.ulp(0), 1, "a number above 0, up to 1")]
BatchSize = Annotated[int, Bounds(1, 2**16, "a whole number from 1 to 65,536")]
Seed = Annotated[int, Bounds(0, 2**32 - 1, "a whole number from 0 to 2^32 - 1")]
Radius = Annotated[float, Bounds(math.ulp(0), math.inf, "a number above 0, or inf")]
Iterations = Annotated[int, Bounds(1, 10**4, "a whole number from 1 to 10,000")]

_WORDING = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "text",
    types.NoneType: "None",
}
_MISFIT = object()


def require(condition: object, message: str) -> None:
    """Raises `SettingError(message)` unless the condition holds."""
    if not condition:
        raise SettingError(message)


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that names the closest of `known`, if one is close, and lists them."""
    known = sorted(known)
    closest = difflib.get_close_matches(name.lower(), known, n=1)
    guess = f"Did you mean {closest[0]}? " if closest else ""
    return f"{guess}Choose from: {', '.join(known)}."


def some(items: Sequence[str], most: int = 20) -> str:
    """Lists the first few."""
    more = f", and {len(items) - most} more" * (len(items) > most)
    return ", ".join(items[:most]) + more or "nothing"


def field_hints(cls: type) -> dict[str, Any]:
    """Maps each constructor field of a dataclass to its annotation."""
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def mentions(hint: Any, kinds: type | tuple[type, ...]) -> bool:
    """Whether one of `kinds`, or a subclass, appears in the annotation, outside a signature."""
    if isinstance(hint, type):
        return issubclass(hint, kinds)
    parts = () if typing.get_origin(hint) is Callable else typing.get_args(hint)
    return any(mentions(part, kinds) for part in parts)


def conform(value: Any, hint: Any, label: str) -> Any:
    """Returns `value` as the annotated type; a type that is not understood accepts anything.

    Example:
        >>> conform(1, Share, "threshold")
        1.0
    """
    if value is None and types.NoneType in getattr(hint, "__args__", ()):
        return None  # The usual case in a one-shot call, where microseconds count.
    converted = _convert(value, hint)
    if converted is _MISFIT:
        raise SettingError(f"{label} must be {_describe(hint)}, not {value!r}.")
    return converted


def _convert(value: Any, hint: Any) -> Any:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        value = _convert(value, parts[0])
        bounds = [part for part in parts if isinstance(part, Bounds)]
        fits = value is not _MISFIT and all(b.low <= value <= b.high for b in bounds)
        return value if fits else _MISFIT
    if origin in (typing.Union, types.UnionType):
        if isinstance(value, float) and mentions(hint, float):  # As a share, 1.0 is not one client.
            parts = tuple(part for part in parts if mentions(part, float))
        options = (_convert(value, part) for part in parts)
        return next((option for option in options if option is not _MISFIT), _MISFIT)
    if origin is Literal:
        value = value.lower() if isinstance(value, str) and value not in parts else value
        return value if value in parts else _MISFIT
    if origin is tuple and parts[-1:] == (...,):
        items = value if isinstance(value, tuple | list) else [value]
        items = tuple(_convert(item, parts[0]) for item in items)
        return _MISFIT if any(item is _MISFIT for item in items) else items
    if hint in (int, float):
        # NumPy and JAX scalars, as a loop over an array gives them.
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if hint is int and isinstance(value, float) and value.is_integer():  # As 1e3 is.
            return int(value)
        kind = numbers.Integral if hint is int else numbers.Real
        fits = isinstance(value, kind) and not isinstance(value, bool) and value == value
        return hint(value) if fits else _MISFIT
    return _MISFIT if hint in _WORDING and not isinstance(value, hint) else value


def _describe(hint: Any) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return next((b.wording for b in parts if isinstance(b, Bounds)), _describe(parts[0]))
    if origin is Literal:
        return " or ".join(map(repr, parts))
    if origin is tuple:
        return f"a list, each item {_describe(parts[0])}"
    return ", or ".join(map(_describe, parts)) if parts else _WORDING.get(hint, str(hint))
