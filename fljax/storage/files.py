"""Writing into a folder so that nothing is lost, to a crash, a full disk or a second process.

Only files that fljax wrote are replaced, and one that was edited since is kept as a copy.
"""

import contextlib
import hashlib
import itertools
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from fljax import archive, ledger
from fljax.storage import migration
from fljax.values import SettingError

OTHER_FOLDER = "Choose another --out, or remove that folder."

Content = str | bytes | archive.Arrays


@contextlib.contextmanager
def locked(folder: Path, name: str = ".lock", *, wait: bool = False) -> Iterator[None]:
    """Makes the folder, and holds it against other processes until the block ends."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / name, blocking=wait))
        except filelock.Timeout:
            raise StorageError(
                f"Another run is writing to {folder}. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise StorageError(f"Cannot write to the folder {folder}: {error.strerror}.") from None
        yield


class StorageError(SettingError):
    """The folder is at fault, not the experiment."""


def require_own(folder: Path, names: Iterable[str]) -> ledger.Ledger:
    """Refuses if a file of one of these names is not fljax's. Returns the folder's ledger."""
    own = ledger.read(folder) or migration.ledger(folder)
    theirs = [name for name in names if name not in own and os.path.lexists(folder / name)]
    if theirs:
        raise StorageError(
            f"{folder} holds {', '.join(theirs)}, which fljax did not write and will not replace. "
            "Move that away, or choose another --out."
        )
    return own


def replace(folder: Path, files: Mapping[str, Content], remove: Iterable[str] = ()) -> None:
    """Replaces each file atomically, in this order, and none before all are on the disk.

    Args:
        remove: Files that these make outdated. They go if they are as fljax wrote them.
    """
    contents = {name: x.encode() if isinstance(x, str) else x for name, x in files.items()}
    drafts: dict[str, Path] = {}
    with locked(folder, ".files.lock", wait=True):
        before = require_own(folder, contents)
        try:
            gone = [name for name in remove if name in before]
            found = {name: _found(folder / name, before.get(name)) for name in (*contents, *gone)}
            edited = [k for k, v in found.items() if _is_edited(v, before.get(k), contents.get(k))]
            own = before | {
                # The content that is there now stays listed, in case this write is cut short.
                name: [_hash(x) for x in (new, found[name] * (name not in edited)) if x]
                if isinstance(new, bytes)
                else []
                for name, new in contents.items()
            }
            if own != ledger.read(folder):
                contents = {ledger.NAME: json.dumps(own, indent=1).encode()} | contents
            for name, content in contents.items():
                drafts[name] = (folder / name).with_name(f".{Path(name).name}.draft")
                _write(drafts[name], content)
            for name in edited:
                _keep_copy(folder / name)
            for name, draft in drafts.items():
                draft.replace(folder / name)
            for name in gone:
                (folder / name).unlink(missing_ok=True)
        except OSError as error:
            for draft in drafts.values():
                with contextlib.suppress(OSError):
                    draft.unlink()
            raise StorageError(
                f"Cannot write to {folder}: {error.strerror}. What it held is unchanged."
            ) from None


def create(file: Path, content: bytes) -> None:
    """Writes a file whose name the user chose. It replaces none."""
    if os.path.lexists(file):
        raise StorageError(f"{file} exists already. Remove it, or choose another name.")
    try:
        _write(file, content)
    except OSError as error:
        with contextlib.suppress(OSError):
            file.unlink()
        raise StorageError(f"Cannot write {file}: {error.strerror}.") from None


def move(source: Path, target: Path) -> None:
    """Renames a folder, to a name that is free."""
    try:
        target.parent.mkdir(exist_ok=True)
        source.rename(target)
    except OSError as error:
        raise StorageError(f"Cannot move {source} to {target}: {error.strerror}.") from None


def _found(file: Path, hashes: list[str] | None) -> bytes:
    return file.read_bytes() if hashes and file.exists() else b""


def _is_edited(found: bytes, hashes: list[str] | None, new: Any) -> bool:
    """A file that was only cut short holds nothing that the new content lacks."""
    is_start = isinstance(new, bytes) and new.startswith(found)
    return bool(found) and _hash(found) not in (hashes or ()) and not is_start


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _keep_copy(file: Path) -> None:
    names = (file.with_stem(f"{file.stem}.edited-{number}") for number in itertools.count(1))
    copy = file.rename(next(name for name in names if not os.path.lexists(name)))
    warnings.warn(f"{file} was edited, so your version is kept as {copy.name}.", stacklevel=1)


def _write(file: Path, content: bytes | archive.Arrays) -> None:
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as stream:
        if isinstance(content, Mapping):
            archive.write(stream, content)
        else:
            stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
