"""Unpacks the tar and zip files that data sets come in."""

import contextlib
import functools
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from fljax.values import SettingError, require

MAX_UNPACKED = 64 * 2**30
_NAME = re.compile(r".*\.(zip|tgz|tbz2|txz|tar(\.(gz|bz2|xz))?)", re.IGNORECASE)
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError)


def matches(file: Path) -> bool:
    return bool(_NAME.fullmatch(file.name))


@contextlib.contextmanager
def unpacked(archive: Path, wanted: str = "") -> Iterator[Path]:
    """A temporary folder with the archive's files, or only those with `wanted` in their name."""
    with tempfile.TemporaryDirectory(prefix="fljax-") as folder:
        try:
            _unpack(archive, Path(folder), wanted)
        except (*_DAMAGE, RuntimeError) as error:  # The last is zipfile's for a password.
            raise SettingError(f"Cannot unpack it: {error}. Copy or download it again.") from None
        yield Path(folder)


def _unpack(archive: Path, folder: Path, wanted: str) -> None:
    room, total = min(MAX_UNPACKED, shutil.disk_usage(folder).free), 0
    for name, size, open_member in _members(archive):
        path = PureWindowsPath(name)  # It knows both separators, and drives.
        require(
            not path.anchor and ".." not in path.parts,
            f"Its entry {name} would land outside the folder that it is unpacked in.",
        )
        if wanted in name:
            total += size
            require(total <= room, f"It unpacks to more than the {room >> 30} GiB allowed or free.")
            target = folder.joinpath(*path.parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with open_member() as source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy)


def _members(archive: Path) -> Iterator[tuple[str, int, Callable[[], Any]]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                if not info.is_dir():
                    yield info.filename, info.file_size, functools.partial(zipped.open, info)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            require(
                member.isfile() or member.isdir(),
                f"Its entry {member.name} is a link or a device, which could lead anywhere.",
            )
            if member.isfile():
                yield member.name, member.size, functools.partial(tar.extractfile, member)
        # tarfile takes a cut between two entries for the end, which has a block of zeros.
        stream: Any = tar.fileobj
        stream.seek(tar.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it ends early")
        while stream.read(2**20):  # A compressed stream's checksum comes last.
            pass
