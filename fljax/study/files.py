"""Writing into a folder so that a crash, a full disk or a second process loses nothing."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from fljax.engine import archive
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


def replace(folder: Path, files: Mapping[str, Content]) -> None:
    """Replaces each file atomically, in this order, and none before all are on the disk."""
    drafts = {name: folder / f".{name}.draft" for name in files}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            _write(drafts[name], content)
        for name, draft in drafts.items():
            draft.replace(folder / name)
    except OSError as error:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()
        raise StorageError(
            f"Cannot write to {folder}: {error.strerror}. What it held is unchanged."
        ) from None


def _write(file: Path, content: Content) -> None:
    with file.open("wb") as stream:
        if isinstance(content, Mapping):
            archive.write(stream, content)
        else:
            stream.write(content.encode() if isinstance(content, str) else content)
        stream.flush()
        os.fsync(stream.fileno())
