"""Reads what format 1 stored as format 2 has it. Nothing else knows the earlier format."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fljax import data
from fljax.engine.experiment import source_of
from fljax.ledger import Ledger
from fljax.storage.identity import UNKNOWN, identify_data
from fljax.storage.summary import reach
from fljax.values import SettingError

# What did not exist yet, with the values that do what was done then.
_FIELDS = {"label": "", "client_column": "", "init_from": "", "proximal": "0.0"}
_FIELDS |= {"precision": "float32", "dropout": "0.0", "augment": "none", "normalize": "False"}
_FIELDS |= {"lr_schedule": "constant", "server_lr_schedule": "constant", "algorithm": "plain"}
_ARGUMENTS = {
    "resnet18": ["width=32"],
    "afa": ["cosine_on='updates'"],
    "stamping": ["inverter=neural_cleanse"],
    "lin": [
        "inverter=neural_cleanse, variant='once', budget=1.0, epochs=10, batch_size=64, lr=0.01, "
        "short_steps=50",
        "score='loss_change'",
        "boost=1.0, weight_decay=0.0",
    ],
    "flip": ["goals='pairs', boost=1.0, weight_decay=0.0"],
}
_DECAYING = ("adamw", "adabelief", "lion")
_RUN_FILES = "summary.json config.flags metrics.csv clients.csv report.html triggers.npz"
_REPORTS = "runs.csv table.csv table.md table.tex report.html"
_FIGURES = "table curves trade_off triggers accepted"


def settings(flags: Mapping[str, str]) -> dict[str, str]:
    """The flags of a run."""
    flags = {**_FIELDS, "frozen": "", **flags}
    for field in ("model", "aggregator", "defense"):
        text = re.sub(r"^all_targets(?=\(.*, bank=)", "stamping", flags.get(field, "none"))
        for name, additions in _ARGUMENTS.items():
            for added in additions:
                lacking = rf"\b({name}\((?![^()]*\b{added.partition('=')[0]}=)[^()]*)\)"
                text = re.sub(lacking, rf"\1, {added})", text)
        flags |= {field: text} if field in flags else {}
    return flags


def identity(stored: Mapping[str, str]) -> dict[str, str]:
    """Every method was at its first revision, and a plug-in was known by a hash of its source."""
    found = settings(stored) | {"frozen": "()"}
    for field, text in stored.items():
        spelt, had_source, _ = text.partition(" with source ")
        if had_source:
            found |= {field: spelt, f"{field} program": UNKNOWN, f"{field} values": UNKNOWN}
    if (name := found.get("server_optimizer", "").partition("(")[0]) in _DECAYING:
        found["server_optimizer revision"] = f"{name} 2"  # That changed them only for clients.
    return found


def label(fields: Mapping[str, Any], content: str) -> dict[str, str]:
    """A table's labels were in its first column, unless one was named."""
    for choice in ("", "1") * (not fields["label"] and isinstance(fields["data"], str)):
        with contextlib.suppress(SettingError):
            if identify_data(data.load(*source_of({**fields, "label": choice}))) == content:
                return {"label": choice}
    return {}


def summary(stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The summary of a run. Its `format` stays, as that of the files beside it."""
    writer = {"from_round": 1, "versions": stored.get("versions"), "device": stored.get("device")}
    added = {"experiment": identity(stored["experiment"]), "written_by": [writer], "earlier": {}}
    with contextlib.suppress(OSError, ValueError, KeyError):  # `load` says what is wrong with it.
        attacked = stored["experiment"]["attack"] != "none" and stored["status"] == "finished"
        added |= reach(pd.read_csv(folder / "clients.csv") if attacked else None)
    return {**stored, **added}


def ledger(folder: Path) -> Ledger:
    """The files of a folder that has no ledger, which are known by the results beside them."""
    names = [file.name for file in folder.glob("pretrained-*.npz")]
    if _has_entry(folder / "summary.json", "experiment"):
        names += [*_RUN_FILES.split(), "checkpoint.npz"]
    if _has_entry(folder / "scan.json", "flagged"):
        names += ["scan.json", "scan.png"]
    if _has_entry(folder / "sweep.json", "axes"):
        reports = [*_REPORTS.split(), *(f"figures/{name}.pdf" for name in _FIGURES.split())]
        names += ["sweep.json", *reports * (folder / "runs.csv").exists()]
    return {name: [] for name in names if (folder / name).exists()}


def _has_entry(file: Path, name: str) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return {"format", name} <= set(json.loads(file.read_bytes()))
    return False
