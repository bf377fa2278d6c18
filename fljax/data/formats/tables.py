"""Tables in text, with a row for each sample. Purchase-100 is one."""

import collections
import csv
import dataclasses
import gzip
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fljax.data.assembly import Part, assemble, one_per_split
from fljax.data.dataset import MAX_BYTES, Dataset
from fljax.data.formats.table_layout import Layout
from fljax.values import SettingError, require, suggest

_NAME = re.compile(r".*\.(csv|tsv)(\.gz)?|dataset_purchase", re.IGNORECASE)
_FIRST_LINES = 200
_CELLS_AT_ONCE = 4_000_000


class Columns(NamedTuple):
    """The columns that the user has named, by their settings. Empty text names none."""

    label: str = ""
    client_column: str = ""

    def refuse(self, reason: str) -> None:
        """For data that is no table."""
        for setting, name in self._asdict().items():
            require(not name, f"{setting}={name!r} names a column of a table, but {reason}.")


@dataclasses.dataclass(frozen=True)
class _Table:
    features: np.ndarray
    labels: np.ndarray  # As text.
    names: list[str]  # Of the features.
    clients: np.ndarray | None  # As text.


def matches(file: Path) -> bool:
    return bool(_NAME.fullmatch(file.name))


def read(files: Sequence[Path], root: Path, named: Columns) -> Dataset:
    tables = [_read_file(file, named) for file in one_per_split(files, root)]
    labels = _labels([table.labels for table in tables])
    parts = [Part(_like(tables[0], t), y, t.clients) for t, y in zip(tables, labels, strict=True)]
    return assemble(parts[0], parts[1] if parts[1:] else None, str(root), renumber=True)


def _like(first: _Table, table: _Table) -> np.ndarray:
    """The table's features, in the order of the first one's."""
    if table.names == first.names:
        return table.features
    odd = sorted(set(first.names) ^ set(table.names))
    require(not odd, f"Only one of the training and the test table has the columns {odd[:10]}.")
    return table.features[:, [table.names.index(name) for name in first.names]]


def _read_file(file: Path, named: Columns) -> _Table:
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rt", encoding="utf-8-sig") as text:
            layout = Layout.of(list(itertools.islice(text, _FIRST_LINES)), named.label)
            text.seek(0)
            for _ in range(layout.skipped):
                text.readline()
            return _table(text, layout, named)
    except UnicodeError:
        raise SettingError(f"{file.name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (OSError, ValueError, EOFError, csv.Error, zlib.error) as error:
        raise SettingError(f"Cannot read {file.name}: {str(error).strip().rstrip('.')}.") from None


def _table(text: Any, layout: Layout, named: Columns) -> _Table:
    numbers = [f"column {number + 1}" for number in range(layout.width)]
    names = [name.lower() for name in layout.header] if layout.header else numbers
    repeated = {name for name in names if name and names.count(name) > 1}
    require(not repeated, f"its header repeats {', '.join(sorted(repeated))}")
    # An unnamed first column is the index that pandas and R write.
    usable = [i for i, name in enumerate(names) if i or name not in ("", "unnamed: 0")]
    owned = [_place(names, named.client_column)] if named.client_column else []
    labelled = _label_column(names, [i for i in usable if i not in owned], named.label)
    require(labelled not in owned, "the labels and the clients cannot be the same column")
    titles = [name or number for name, number in zip(names, numbers, strict=True)]

    needs = {labelled: "a label is needed"} | dict.fromkeys(owned, "a client is needed")
    features, columns, texts = [], None, collections.defaultdict(list)
    for chunk in _chunks(text, layout, needs):
        if columns is None:  # A separator at the end of each line makes an empty column.
            empty = chunk.isna().all() & np.array([not (layout.header and n) for n in names])
            columns = [i for i in usable if i not in needs and not empty[i]]
            require(columns, "it has no column of features")
        for place, need in needs.items():
            _require_complete(chunk[place].notna(), chunk[place], titles[place], need)
            texts[place].append(chunk[place].str.split().str.join(" ").to_numpy(str))
        features.append(_numbers(chunk[columns], titles, layout.decimal))
        size = sum(block.nbytes for block in features)
        require(size <= MAX_BYTES, f"it is above the limit of {MAX_BYTES >> 30} GiB as float32")
    labels, *owners = (np.concatenate(texts[place]) for place in needs)
    clients = _checked_clients(*owners) if owners else None
    table = _Table(np.concatenate(features), labels, [titles[i] for i in columns or []], clients)
    return _with_checked_labels(table, titles[labelled], layout.decimal)


def _label_column(names: list[str], usable: list[int], label: str) -> int:
    if label.strip() or "label" in names:
        return _place(names, label.strip() or "label")
    require(usable, "it has no column of labels")
    return usable[0]


def _place(names: list[str], column: str) -> int:
    wanted = column.strip().lower()
    if wanted in names:
        return names.index(wanted)
    if re.fullmatch(r"-?[1-9]\d*", wanted) and abs(place := int(wanted)) <= len(names):
        return place - 1 if place > 0 else len(names) + place
    hint = suggest(wanted, [name for name in names[:50] if name])
    raise SettingError(f"it has no column {column!r}. A number from 1, or −1, also serves. {hint}")


def _chunks(text: Any, layout: Layout, as_text: Iterable[int]) -> Iterator[pd.DataFrame]:
    """The rows that are not empty, indexed by their line in the file."""
    chunks = pd.read_csv(
        text,
        sep=r"\s+" if layout.separator == " " else layout.separator,
        decimal=layout.decimal,
        header=None,
        dtype=dict.fromkeys(as_text, str),
        keep_default_na=False,
        na_values=[""],
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
        chunksize=max(_CELLS_AT_ONCE // layout.width, 1),
    )
    for chunk in chunks:
        require(
            chunk.shape[1] == layout.width,
            f"line {layout.skipped + 1} has {chunk.shape[1]} cells, and most have {layout.width}",
        )
        chunk.index += layout.skipped + 1
        if len(filled := chunk.dropna(how="all")):
            yield filled


def _numbers(chunk: pd.DataFrame, titles: list[str], decimal: str) -> np.ndarray:
    parsed = chunk.copy(deep=False)
    for column in chunk.select_dtypes(exclude=["number", "bool"]):
        cells = chunk[column].astype(str).str.strip().str.lower()
        cells = cells.replace({"true": "1", "false": "0"})
        if decimal == ",":  # Then a point could only mark thousands.
            cells = cells.str.replace(".", "?").str.replace(",", ".")
        parsed[column] = pd.to_numeric(cells, errors="coerce")
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(parsed.to_numpy(np.float32))
    if not (finite := np.isfinite(values)).all():
        place = np.argwhere(~finite)[0][1]
        column = chunk.columns[place]
        cells, title = chunk[column], titles[column]
        all_text = cells.notna().all() and parsed[column].isna().all()
        remedy = ". Name it with --label or --client_column, or remove it" * int(all_text)
        _require_complete(finite[:, place], cells, title, f"a finite number is needed{remedy}")
    return values


def _require_complete(good: Any, cells: pd.Series, title: str, rule: str) -> None:
    if not good.all():
        line, value = next(cells[~good].items())
        found = "nothing" if pd.isna(value) else repr(str(value))
        raise SettingError(f"line {line} has {found} in {title!r}, where {rule}")


def _with_checked_labels(table: _Table, title: str, decimal: str) -> _Table:
    classes, counts = np.unique(table.labels, return_counts=True)
    remedy = "If the labels are in another column, name it with --label"
    values = pd.to_numeric(pd.Series(classes).str.replace(decimal, "."), errors="coerce")
    odd = classes[values.notna() & (values % 1 != 0)]
    require(
        not odd.size, f"{title!r} has the value {''.join(odd[:1])}, which is no class. {remedy}"
    )
    require(
        2 * len(classes) <= len(table.labels) or len(classes) <= 10,
        f"{title!r} has {len(classes)} different values in {len(table.labels)} rows. {remedy}",
    )
    words = classes[values.isna()]
    require(
        not words.size or counts[values.notna()].sum() < 0.9 * len(table.labels),
        f"{title!r} holds numbers, but also {''.join(words[:1])!r}",
    )
    _require_no_total(table.labels)
    _require_one_spelling([word for word in words if len(word) > 1], "labels")
    return dataclasses.replace(
        table,
        labels=np.char.replace(table.labels, decimal, ".") if not words.size else table.labels,
    )


def _checked_clients(ids: np.ndarray) -> np.ndarray:
    _require_no_total(ids)
    _require_one_spelling(np.unique(ids), "clients")
    return ids


def _require_no_total(cells: np.ndarray) -> None:
    is_total = cells[-1].lower().rstrip(":") in ("total", "totals", "sum", "grand total")
    require(not is_total, "its last row is a total, not a sample. Remove it")


def _require_one_spelling(words: Iterable[str], what: str) -> None:
    spellings = pd.Series(list(words), dtype=str)
    twins = spellings[spellings.str.lower().duplicated(keep=False)].tolist()
    require(not twins, f"the {what} {twins[:4]} differ only in letter case. Spell each one way")


def _labels(texts: list[np.ndarray]) -> list[np.ndarray]:
    """Numbers if all are, so that 10 comes after 9 and 1.0 is 1."""
    try:
        return [text.astype(float) for text in texts]
    except ValueError:
        return texts
