"""The list that fljax keeps, in each folder that it writes to, of the files that are its own."""

import contextlib
import json
from pathlib import Path

NAME = "fljax-files.json"

# For each name, the hashes of the contents that fljax gave it. With none, the name is enough.
Ledger = dict[str, list[str]]


def read(folder: Path) -> Ledger | None:
    """None if the folder has no ledger that can be read."""
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
        return {name: list(x) for name, x in json.loads((folder / NAME).read_bytes()).items()}
    return None
