"""Writes the tables of docs/papers.md from the figures in experiments/results."""

import importlib
import re
from pathlib import Path

from experiments.papers import results

PAGE = Path(__file__).parents[1] / "docs/papers.md"
_TABLE = re.compile(r"(<!-- (experiments\.\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def with_tables(text: str) -> str:
    """Fills each pair of markers with the table of the script that the first one names."""
    runs = results.kept()

    def table(found: re.Match[str]) -> str:
        return f"{found[1]}\n{importlib.import_module(found[2]).TABLE.markdown(runs)}\n\n{found[3]}"

    return _TABLE.sub(table, text)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
