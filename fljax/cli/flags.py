"""absl flags for the fields of `Experiment`, and for each command's own options."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from fljax import spelling
from fljax.engine.experiment import Experiment, read_number, read_value
from fljax.study.presets import PRESETS
from fljax.values import SettingError, field_hints, mentions, require, suggest

FIELDS = {
    field.name: field.metadata["help"]
    + ("" if field.default in (None, (), "") else f" Default: {field.default}.")
    for field in dataclasses.fields(Experiment)
}
PLACE = {
    "preset": "Defaults that other flags override. `fljax list` shows them.",
    "out": "The folder for results. Default: one under runs/, named after the experiment.",
    "devices": "Devices that a process uses; on a CPU, it makes them. Default: all, or one a core.",
    "chunk_size": "Clients that a device holds at once. Default: 1 on a CPU; on a GPU, what fits.",
    "rounds_per_dispatch": "The most rounds without a wait on the host. Default: 1 on a CPU, up to "
    "32 on a GPU.",
    "deterministic": "Makes a GPU repeat its results exactly.",
    "keep_updates": "Writes the clients' updates of every so many rounds under updates/.",
}
HOSTS = {
    "coordinator": "Joins other processes in one run: HOST:PORT of process 0, or slurm.",
    "processes": "How many processes there are.",
    "process_id": "This one's number, from 0. Process 0 writes the results.",
}
RUN = {"debug": "Runs each round without compiling it, so that a plug-in can print its arrays."}
SWEEP = {
    "seeds": "Runs this many seeds, from 0.",
    "row": "A named row that sets several fields: --row='FLIP: --defense=flip --threshold=0.3'.",
    "dry_run": "Checks and lists the runs, and trains nothing.",
    "runs_at_once": "The most runs that train in one program. Default: 1 on a CPU, up to 32 on a "
    "GPU.",
    "workers": "Processes that train runs on the CPU. Default: enough to use every core.",
    "dask": "Trains on a Dask cluster: its scheduler's address, tcp://HOST:PORT, or file.",
}
SCAN = {
    "inverter": "neural_cleanse or abs. Default: neural_cleanse.",
    "images": "Clean test images of each class. Default: 20.",
    "steps": "Of the inverter, for each class. Default: 300.",
    "pair_steps": "For each entry of the class-distance matrix. Default: 100, or 0 (no matrix) "
    "above 20 classes.",
    "min_score": "A flagged class has a higher anomaly score than this. Default: 1.5.",
    "max_ratio": "And a trigger of at most this share of the median size. Default: 0.45.",
    "data": "In place of the run's own.",
    "model": "The run's model, if its flags cannot spell it.",
    "seed": "Of the search. Default: 0.",
    "devices": "As in fljax run.",
    "out": "The folder for scan.json and scan.png. Default: the run's.",
}
REPORT = {
    "out": "The folder for the tables and figures. Default: the sweep's, if there is only one.",
    "width": "Of the figures: page, or column for one column of two. Default: page.",
}
EXPORT = {
    "to": "The new file: .npz, .msgpack or .safetensors.",
    "layout": "flax, or torch for a state_dict. Default: flax.",
    "like": "A file with a state_dict, whose names the layers get. Default: the run's init_from.",
    "model": SCAN["model"],
}
_DATA = (
    "data",
    "label",
    "client_column",
    "image_shape",
    "tokens",
    "partition",
    "clients",
    "seed",
    "plot",
)
_TEXT_OPTIONS = ("out", "inverter", "data", "model", "coordinator", "dask", *EXPORT)
_SWITCHES = ("dry_run", "deterministic", "debug")
_TRUTH_VALUES = {
    f"--{prefix}{name}": f"--{name}={not prefix}"
    for name, hint in field_hints(Experiment).items()
    if mentions(hint, bool)
    for prefix in ("", "no")
}

Given = dict[str, list[Any]]  # Each flag's values, in order.


def describe(helps: Mapping[str, str]) -> str:
    """One line of help for each flag."""
    return "\n".join(
        flags.text_wrap(text, 100, indent=" " * 24, firstline_indent=f"  --{name:<20}")
        for name, text in helps.items()
    )


def parse_run(arguments: Sequence[str]) -> tuple[Experiment, dict[str, Any]]:
    """Returns the experiment, and the options of `PLACE`, `HOSTS` and `RUN`."""
    given = _flags_only([*FIELDS, *PLACE, *HOSTS, *RUN], arguments)
    require(
        "coordinator" in given or not HOSTS.keys() & given.keys(),
        "--processes and --process_id need --coordinator.",
    )
    return Experiment(**_preset(given) | _fields(given)), _options(given, [*PLACE, *HOSTS, *RUN])


def parse_sweep(arguments: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the fields that all runs share, and the other arguments of `fljax.sweep`."""
    given = _flags_only([*FIELDS, *PLACE, *SWEEP], arguments)
    require(not {"seed", "seeds"} <= given.keys(), "Give either --seed or --seeds.")
    rows = [_row(text) for text in given.pop("row", [])]
    require(len(dict(rows)) == len(rows), "Two rows have the same name.")
    axes = {
        name: [read_value(name, text) for text in texts]
        for name, texts in given.items()
        if name in FIELDS and len(texts) > 1
    }
    if len(presets := dict.fromkeys(given.get("preset", ()))) > 1:
        require(not rows, "Several presets make the rows of the table, so --row cannot be added.")
        del given["preset"]
        rows = [(name, _without(_preset({"preset": [name]}), given)) for name in presets]
    options = _options(given, [*PLACE, *SWEEP]) | {"rows": dict(rows) or None}
    shared = _fields({name: texts for name, texts in given.items() if name not in axes})
    return _preset(given) | shared, options | axes


def parse_data(arguments: Sequence[str]) -> tuple[Experiment, dict[str, Any]]:
    """Reads the arguments of `fljax data`, for `data_summary.describe`."""
    given, stray = _read(_DATA, arguments)
    sources = stray + given.get("data", [])[-1:]
    require(len(sources) == 1, "fljax data takes one name or path, as in: fljax data mnist_5k")
    fields: dict[str, Any] = _fields(given) | {
        "data": sources[0],
        "clients_per_round": 1,
        "attackers": 0,
    }
    by_client = not {"partition", "clients"} & set(given)
    return Experiment(**fields), {"by_client": by_client, "plot": given.get("plot", [None])[-1]}


def parse_report(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Reads the folders and the options of `fljax report`."""
    given, folders = _read(REPORT, arguments)
    require(folders, "fljax report takes a folder, as in: fljax report runs/a")
    require(
        len(folders) == 1 or "out" in given,
        "A report of several folders needs one of its own, as in --out=runs/both.",
    )
    return folders, _options(given, REPORT)


def parse_folder(
    command: str, names: Iterable[str], arguments: Sequence[str]
) -> tuple[str, dict[str, Any]]:
    """Reads the arguments of a command that takes one folder and these options."""
    given, stray = _read(names, arguments)
    require(len(stray) == 1, f"fljax {command} takes one folder, as in: fljax {command} runs/a")
    return stray[0], _options(given, names)


def _read(names: Iterable[str], arguments: Sequence[str]) -> tuple[Given, list[str]]:
    """The flags that are set, and the other arguments. Values stay text, to be checked later."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for name in names:
        define: Any = flags.DEFINE_boolean if name in _SWITCHES else flags.DEFINE_multi_string
        define(name, None, name, flag_values=values)
    try:
        _, *stray = values(["fljax", *_with_truth_values(list(_expanded(arguments)))])
    except flags.UnrecognizedFlagError as error:
        hint = suggest(error.flagname.replace("-", "_"), values) if len(values) else ""
        raise SettingError(f"Unknown flag --{error.flagname}. {hint}".strip()) from None
    except (flags.Error, OSError, UnicodeError) as error:
        raise SettingError(f"Cannot read the flags: {error}") from None
    given = {name: value for name, value in values.flag_values_dict().items() if value}
    return {name: v if isinstance(v, list) else [str(v)] for name, v in given.items()}, stray


def _expanded(arguments: Iterable[str], inside: tuple[Path, ...] = ()) -> Iterator[str]:
    """With each flag file in place of its name. absl's own reader stumbles on a byte-order mark."""
    rest = iter(arguments)
    for argument in rest:
        flag, has_value, value = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        file = Path(value if has_value else next(rest, "")).expanduser().resolve()
        require(file not in inside, f"The flag file {file} names itself.")
        lines = map(str.strip, file.read_text(encoding="utf-8-sig").splitlines())
        yield from _expanded(
            [x for x in lines if x and not x.startswith(("#", "//"))], (*inside, file)
        )


def _with_truth_values(arguments: Sequence[str]) -> Iterator[str]:
    """A field can be an axis, so it is no switch to absl. It may still be written as one."""
    for argument, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        is_bare = following.startswith("-")
        yield _TRUTH_VALUES.get(argument, argument) if is_bare else argument


def _without(fields: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _flags_only(names: Iterable[str], arguments: Sequence[str]) -> Given:
    given, stray = _read(names, arguments)
    require(
        not stray,
        f"Unexpected argument {' '.join(stray)!r}. Write flags as --name=value, and put quotes "
        "around a value with spaces or brackets.",
    )
    return given


def _fields(given: Given) -> dict[str, Any]:
    return {name: read_value(name, texts[-1]) for name, texts in given.items() if name in FIELDS}


def _preset(given: Given) -> dict[str, Any]:
    preset = spelling.find(given["preset"][-1], PRESETS, "preset") if "preset" in given else {}
    require(isinstance(preset, dict), f"Unknown preset. Choose from: {', '.join(PRESETS)}.")
    return preset


def _options(given: Given, names: Iterable[str]) -> dict[str, Any]:
    last = {name: given[name][-1] for name in names if name in given and name != "preset"}
    require(last.get("out") != "", "--out is empty. Name a folder, or leave the flag out.")
    return {k: text if k in _TEXT_OPTIONS else read_number(text) for k, text in last.items()}


def _row(text: str) -> tuple[str, dict[str, Any]]:
    """Reads `Name: --field=value --other=value`. The dashes are optional."""
    name, *rest = re.split(r":\s*(?=(?:--)?\w+=|$)", text, maxsplit=1)
    require(rest, f"Cannot read the row {text!r}. Write it as 'Krum: --aggregator=krum'.")
    # A field starts at a space that is not inside the brackets of a call.
    parts = re.split(r"\s+(?=(?:--)?\w+=)(?![^(]*\))", rest[0].strip())
    given = _flags_only(FIELDS, [f"--{part.removeprefix('--')}" for part in parts if part])
    require(
        all(len(texts) == 1 for texts in given.values()), f"The row {name!r} sets a field twice."
    )
    return name, _fields(given)
