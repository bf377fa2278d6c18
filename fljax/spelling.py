"""The one spelling of a component: a name, or a call with literal arguments, which may nest."""

import ast
import dataclasses
import functools
import importlib
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from fljax.values import SettingError, require, suggest

MAX_LENGTH = 2000
_WORDS = {"true": True, "false": False, "inf": math.inf}
_PYTHON_OBJECT = "<Python object: "


@dataclasses.dataclass(frozen=True)
class Call:
    """A parsed spelling. A bare name is a call without arguments."""

    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def normalize(name: str) -> str:
    """Drops what names ignore: letter case, `_` and `-`."""
    return name.strip().lower().replace("_", "").replace("-", "")


def parse(text: str, kind: str) -> Call:
    """Parses a spelling without evaluating it. `kind` names it in errors.

    Example:
        >>> parse("All-Targets(steps=5)", "defense")
        Call(name='All_Targets', args=(), kwargs={'steps': 5})
    """
    refuse_placeholder(text, kind)
    require(len(text) <= MAX_LENGTH, f"The {kind} is longer than {MAX_LENGTH} characters.")
    try:
        call = _read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        call = None
    if isinstance(call, str):  # No shell takes the quotes off a line of a flag file.
        return parse(call, kind)
    if not isinstance(call, Call):
        raise SettingError(
            f"Cannot read the {kind} {text!r}. Write a name, or a name with plain values for "
            "its arguments, such as name(count=2, rate=0.5)."
        )
    return call


def _read(node: ast.expr) -> Any:
    match node:
        case ast.Name(id=name):
            return _WORDS.get(name.lower(), Call(name))
        case ast.Constant(value=None):
            return Call("none")
        case ast.Attribute(value=owner, attr=name):
            return Call(f"{_name(owner)}.{name}")
        case ast.BinOp(left=left, op=ast.Sub(), right=right):  # A hyphen inside a name.
            if isinstance(rest := _read(right), Call):
                return dataclasses.replace(rest, name=f"{_name(left)}_{rest.name}")
        case ast.Call(func=function, args=args, keywords=keywords):
            kwargs = {keyword.arg: _read(keyword.value) for keyword in keywords if keyword.arg}
            if len(kwargs) == len(keywords):
                return Call(_name(function), tuple(map(_read, args)), kwargs)
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(_read, items))
    return ast.literal_eval(node)


def _name(node: ast.expr) -> str:
    call = _read(node)
    if not isinstance(call, Call) or call.args or call.kwargs:
        raise ValueError("not a name")
    return call.name


def plain(value: Any, label: str) -> Any:
    """Reads an argument that is not a component. A bare word is text, as shells eat quotes."""
    if isinstance(value, tuple):
        return tuple(plain(item, label) for item in value)
    if not isinstance(value, Call):
        return value
    require(not (value.args or value.kwargs), f"{label} takes a plain value, not {value.name}(…).")
    return None if normalize(value.name) == "none" else value.name


def resolve(value: Any, known: Mapping[str, Any], kind: str) -> tuple[Any, Call]:
    """What a spelling names, and the call with its arguments. An object stands for itself."""
    call = parse(value, kind) if isinstance(value, str) else value
    if isinstance(call, Call):
        return find(call.name, known, kind), call
    return value, Call(_name_of(value))


def _name_of(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


def find(name: str, known: Mapping[str, Any], kind: str) -> Any:
    """Looks a name up in `known`, or imports it if it is dotted."""
    if "." in name:
        return _import(name, kind)
    for candidate, value in known.items():
        if normalize(candidate) == normalize(name):
            return value
    raise SettingError(f"Unknown {kind} {name!r}. {suggest(name, known)}")


def _import(name: str, kind: str) -> Any:
    module, _, attribute = name.rpartition(".")
    if (folder := os.getcwd()) not in sys.path:  # noqa: PTH109
        sys.path.append(folder)
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:  # Importing runs the user's code, which can raise anything.
        raise SettingError(f"Cannot import the {kind} {name}: {error!r}.") from error


def dotted_name(value: Any) -> str | None:
    """The name under which another process could import a class or function, if any."""
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    found = getattr(sys.modules.get(module), name, None)
    return f"{module}.{name}" if found is value and module != "__main__" else None


def is_literal(value: Any) -> bool:
    """Whether `repr(value)` reads back as the same value."""
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def write(name: str | None, arguments: Mapping[str, str], owner: Any) -> str:
    """Joins a name and its spelt arguments; gives a placeholder for `owner` if one is missing."""
    parts = [text if is_placeholder(text) else f"{key}={text}" for key, text in arguments.items()]
    return write_call(name, parts, owner)


def write_call(name: str | None, parts: Sequence[str], owner: Any) -> str:
    """`write` for arguments without names."""
    if name is None or any(map(is_placeholder, parts)):
        return placeholder(owner)
    return f"{name}({', '.join(parts)})" if parts else name


def is_placeholder(text: str) -> bool:
    """Whether this stands for an object that has no spelling."""
    return text.startswith(_PYTHON_OBJECT)


def write_value(value: Any) -> str:
    """Spells a plain argument."""
    return repr(value) if is_literal(value) else placeholder(value)


def placeholder(value: Any) -> str:
    """Stands for an object that has no spelling. Reading it back is a clear error."""
    value = value.func if isinstance(value, functools.partial) else value
    return f"{_PYTHON_OBJECT}{_name_of(value)}>"


def refuse_placeholder(text: str, kind: str) -> None:
    """Explains why a run that was given a Python object cannot be repeated from its flags."""
    require(
        not is_placeholder(text),
        f"The {kind} was {text}, which flags cannot spell. Repeat the run from Python, or give "
        f"the {kind} again after --flagfile.",
    )
