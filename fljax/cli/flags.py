"""absl flags for the fields of `Experiment`, and for where and how it runs."""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

from absl import flags

from fljax import spelling
from fljax.engine.experiment import Experiment
from fljax.study.presets import PRESETS
from fljax.values import SettingError, field_hints, mentions, require, suggest

_OPTIONS = {
    "preset": f"Defaults that other flags override: {', '.join(PRESETS)}.",
    "out": "The folder for results. Default: one under runs/, named after the experiment.",
    "devices": "Devices to use; on a CPU, host devices to make. Default: all, or one a core.",
    "chunk_size": "Clients that a device trains at once. Default: 1 on a CPU, 64 on a GPU.",
}
_DATA_FLAGS = ("data", "label", "partition", "clients", "seed", "plot")


def define() -> flags.FlagValues:
    """The flags of `fljax run`. All are text here; `Experiment` checks their values."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for field in dataclasses.fields(Experiment):
        default = "" if field.default in (None, (), "") else f" Default: {field.default}."
        flags.DEFINE_string(field.name, None, field.metadata["help"] + default, flag_values=values)
    for name, description in _OPTIONS.items():
        flags.DEFINE_string(name, None, description, flag_values=values)
    return values


def describe() -> str:
    """One line of help for each flag."""
    values = define()
    lines = {name: values[name].help for name in values}
    lines["flagfile"] = "Reads flags from a file, such as a run's config.flags. Later flags win."
    return "\n".join(
        flags.text_wrap(text, 100, indent=" " * 23, firstline_indent=f"  --{name:<19}")
        for name, text in lines.items()
    )


def _given(values: flags.FlagValues, arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The text of each flag that is set, and the other arguments."""
    try:
        _, *stray = values(["fljax", *arguments])
    except flags.UnrecognizedFlagError as error:
        hint = suggest(error.flagname.replace("-", "_"), values)
        raise SettingError(f"Unknown flag --{error.flagname}. {hint}") from None
    except (flags.Error, UnicodeError) as error:
        raise SettingError(f"Cannot read the flags: {error}") from None
    return {
        name: text for name, text in values.flag_values_dict().items() if text is not None
    }, stray


def _fields(given: dict[str, str]) -> dict[str, Any]:
    return {
        name: _number(given[name]) if mentions(hint, (int, float)) else given[name]
        for name, hint in field_hints(Experiment).items()
        if name in given
    }


def parse_data(arguments: Sequence[str]) -> tuple[Experiment, dict[str, Any]]:
    """Reads the arguments of `fljax data`, for `census.describe`."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for name in _DATA_FLAGS:
        flags.DEFINE_string(name, None, name, flag_values=values)
    given, stray = _given(values, arguments)
    sources = stray + ([given["data"]] if "data" in given else [])
    require(len(sources) == 1, "fljax data takes one name or path, as in: fljax data mnist_5k")
    fields: dict[str, Any] = _fields(given) | {
        "data": sources[0],
        "clients_per_round": 1,
        "attackers": 0,
    }
    by_client = not {"partition", "clients"} & set(given)
    return Experiment(**fields), {"by_client": by_client, "plot": given.get("plot")}


def parse(arguments: Sequence[str]) -> tuple[Experiment, dict[str, Any]]:
    """Returns the experiment, and the options `out`, `devices` and `chunk_size`."""
    given, stray = _given(define(), arguments)
    require(
        not stray,
        f"Unexpected argument {' '.join(stray)!r}. Write flags as --name=value, and put quotes "
        "around a value with spaces or brackets.",
    )
    preset = spelling.find(given["preset"], PRESETS, "preset") if "preset" in given else {}
    require(isinstance(preset, dict), f"Unknown preset. Choose from: {', '.join(PRESETS)}.")
    require(given.get("out") != "", "--out is empty. Name a folder, or leave the flag out.")
    options: dict[str, Any] = {"out": given.get("out")}
    for name in ("devices", "chunk_size"):
        options[name] = _number(given[name]) if name in given else None
    return Experiment(**(preset | _fields(given))), options


def _number(text: str) -> Any:
    """A number or a list of them. Other text stays as it is, for `Experiment` to refuse."""
    try:
        return ast.literal_eval(text.strip() or "()")
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text
