"""Works out from a table's first lines how it was saved."""

import collections
import csv
import dataclasses
import re
from collections.abc import Sequence
from typing import Self

from fljax.values import SettingError, require

_SEPARATORS = ("\t", ";", "|", ",", " ")  # A comma may also be a decimal mark, so it comes late.
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|true|false|nan|[-+]?inf", re.I)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclasses.dataclass(frozen=True)
class Layout:
    separator: str
    decimal: str
    width: int
    skipped: int  # Lines above the first sample.
    header: tuple[str, ...] | None

    @classmethod
    def of(cls, lines: Sequence[str], label: str) -> Self:
        """`label` is a column's name, which marks a row as the header."""
        separator, width = _separator(lines)
        rows = [_cells(line, separator) for line in lines]
        first = next((i for i, row in enumerate(rows) if _is_sample(row, width, label)), None)
        if first is None:
            raise SettingError("no row near its top is mostly numbers, as features must be")
        # Titles have few cells. Any other line above the samples must be their one header.
        wide = [i for i in range(first) if _filled(rows[i]) > max(width // 2, 1)]
        for i in wide:
            require(
                i == wide[0] and len(rows[i]) >= _used(rows[first]),
                f"line {i + 1} has too few numbers for a sample, and is no header of all columns",
            )
        header = tuple(rows[wide[0]]) if wide else None
        cells = [cell for row in rows[first:] for cell in row]
        decimal = "." if separator == "," else _decimal(cells)
        return cls(separator, decimal, width, first, header and (header + ("",) * width)[:width])


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [" ".join(cell.split()) for cell in row]


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _used(row: Sequence[str]) -> int:
    """The cells up to the last that is filled."""
    return max(place + 1 for place, cell in enumerate(row) if cell)


def _separator(lines: Sequence[str]) -> tuple[str, int]:
    """The first separator that gives most lines the same number of cells, and that number."""
    lines = [line for line in lines if line.strip()]
    require(lines, "it is empty")
    for separator in _SEPARATORS:
        widths = collections.Counter(len(_cells(line, separator)) for line in lines)
        width, count = widths.most_common(1)[0]
        if width > 1 and 2 * count >= len(lines):
            return separator, width
    raise SettingError("its lines have no common separator. Use commas, semicolons or tabs")


def _is_sample(row: Sequence[str], width: int, label: str) -> bool:
    numbers = [cell for cell in row if _NUMBER.fullmatch(cell)]
    names_label = any(
        cell.lower() in ("label", label.lower()) for cell in row if cell not in numbers and cell
    )
    # pandas numbers the columns that have no names.
    counts_up = len(numbers) >= 3 and numbers == list(map(str, range(len(numbers))))
    is_mostly_numbers = 2 * len(numbers) >= _filled(row) and 2 * _filled(row) > width
    return bool(numbers) and is_mostly_numbers and not names_label and not counts_up


def _decimal(cells: Sequence[str]) -> str:
    with_comma = [cell for cell in cells if "," in cell and _NUMBER.fullmatch(cell)]
    require(
        not with_comma or not all(map(_GROUPED.fullmatch, with_comma)),
        f"the comma in {''.join(with_comma[:1])} could mark decimals or thousands. Save it with "
        "decimal points and no thousands separator",
    )
    return "," if with_comma else "."
