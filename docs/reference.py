"""Writes reference.md from the signatures and docstrings of the public names."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_suffix(".md")
MODULES = (
    "fljax",
    *(f"fljax.{name}" for name in ("aggregators", "algorithms", "attacks", "defenses", "data")),
    *(f"fljax.{name}" for name in ("models", "training", "inversion", "inversion.theory")),
)
_SECTION = re.compile(r"^(?=(?:Args|Returns|Raises|Example|References):$)", re.MULTILINE)
_INTRODUCTION = """\
# API reference

`make reference` writes this page from the source. A class lists its own fields, with their
defaults, and the methods that it adds; it also has those of its bases."""


def public(module: Any) -> dict[str, Any]:
    """The functions and classes that a module exports, or else defines."""
    own = (k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    names = getattr(module, "__all__", None) or [name for name in own if name[0] != "_"]
    values = {name: inspect.unwrap(getattr(module, name)) for name in sorted(names, key=str.lower)}
    return {k: v for k, v in values.items() if getattr(v, "__module__", "").startswith("fljax")}


def _prose(node: Any) -> list[str]:
    text, *sections = _SECTION.split(ast.get_docstring(node) or "")
    return [text.strip(), *([f"```text\n{''.join(sections)}\n```"] if sections else [])]


def _signature(node: ast.FunctionDef, name: str) -> str:
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args))
    is_property = any("property" in ast.unparse(mark) for mark in node.decorator_list)
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    return f"`{name}{'' if is_property else f'({arguments})'}{returns.removesuffix(' -> None')}`"


def _fields(node: ast.ClassDef, lines: list[str]) -> Iterator[str]:
    """As they are written, with their comments."""
    for field in node.body:
        if isinstance(field, ast.AnnAssign):
            first = field.lineno - 1
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            yield textwrap.dedent("\n".join(lines[first : field.end_lineno]))


def _entry(name: str, value: Any) -> Iterator[str]:
    source = inspect.getsource(value)
    (node,) = ast.parse(source).body
    yield f"### {name}"
    if isinstance(node, ast.FunctionDef):
        yield from (_signature(node, name), *_prose(node))
        return
    assert isinstance(node, ast.ClassDef)
    marks = [f"Base: `{ast.unparse(base)}`." for base in node.bases]
    marks += [f"Spelt `{ast.literal_eval(k.value)}`." for k in node.keywords if k.arg == "name"]
    yield from (*_prose(node), " ".join(marks))
    if fields := "\n".join(_fields(node, source.splitlines())):
        yield f"```py\n{fields}\n```"
    for method in node.body:
        if isinstance(method, ast.FunctionDef):
            if method.name == "__init__":
                yield _signature(method, name)
            elif ast.get_docstring(method) and not re.match(r"_(?!_call__)", method.name):
                text = "\n\n".join([_signature(method, method.name), *_prose(method)])
                yield f"- {textwrap.indent(text, '  ').lstrip()}"


def markdown() -> str:
    """The whole page."""
    links = (f"- [{name}](#{name.replace('.', '')})" for name in MODULES)
    parts = [_INTRODUCTION, "\n".join(links)]
    for module in map(importlib.import_module, MODULES):
        parts += [f"## {module.__name__}", inspect.cleandoc(module.__doc__ or "")]
        parts += [part for item in public(module).items() for part in _entry(*item)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(markdown(), encoding="utf-8")
