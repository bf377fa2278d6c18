"""Data sets by name, through tensorflow-datasets and without TensorFlow.

Preparing a set needs TensorFlow. So TFDS only fetches and verifies the files of the papers' sets,
and fljax's readers do the rest.
"""

import dataclasses
import queue
import tempfile
import threading
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np

from fljax import spelling
from fljax.data import archives, cache, files
from fljax.data.assembly import Part, assemble
from fljax.data.dataset import Dataset
from fljax.data.formats.tables import Columns
from fljax.values import SettingError, require, suggest

DOWNLOADED = {
    "mnist": "70,000 digits.",
    "fashion_mnist": "70,000 pieces of clothing.",
    "cifar10": "60,000 colour images of 10 classes.",
    "cifar100": "60,000 colour images of 100 classes.",
    "emnist": "814,255 characters of 62 classes; or emnist/digits, emnist/balanced and so on.",
}
_EMNIST = ("byclass", "bymerge", "balanced", "letters", "digits", "mnist")
_PATIENCE = 5  # Seconds, for a server's first answer.
_AT_ONCE = 4096


def load(name: str) -> Dataset:
    """Downloads one of `DOWNLOADED`, or reads any other set that TFDS has prepared."""
    family, _, config = name.partition("/")
    known = [
        known for known in DOWNLOADED if spelling.normalize(known) == spelling.normalize(family)
    ]
    if not known:
        return _prepared(name)
    family, config = known[0], config.lower()
    configs = _EMNIST if family == "emnist" else ()
    require(
        not config or config in configs,
        f"{name} is not a folder, and {family} has no variant {config!r}. "
        f"{suggest(config, configs) if configs else ''}",
    )
    source = f"{family}/{config}" if config else family

    def fetch() -> Dataset:
        return dataclasses.replace(_read(_download(family), config or "byclass"), source=source)

    return cache.cached(source, "", fetch, always=True)


def _library() -> Any:
    import tensorflow_datasets as tfds  # Slow, and few runs need it.

    # By default it looks names up in Google Cloud Storage.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    return tfds


def _url_infos(family: str) -> dict[str, Any]:
    return dict(_library().builder_cls(family).url_infos)


def _download(family: str) -> Path:
    """A folder with the verified files, under their original names, by which the readers go."""
    tfds, infos, folder = _library(), _url_infos(family), cache.folder() / "downloads" / family
    remedy = (
        f"Without a network, get {', '.join(infos)} elsewhere, and give the folder or the archive "
        "as --data=PATH."
    )
    missing = [url for url, info in infos.items() if not (folder / info.filename).exists()]
    if not missing:
        return folder
    if problem := _unreachable(missing[0]):
        raise SettingError(f"Cannot download {family}: {problem}. {remedy}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as unverified:
            manager = tfds.download.DownloadManager(
                download_dir=unverified, url_infos=infos, force_checksums_validation=True
            )
            for url, path in zip(missing, manager.download(missing), strict=True):
                Path(path).replace(folder / infos[url].filename)
    except Exception as error:  # It passes on whatever its HTTP library raises.
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise SettingError(f"Cannot download {family}: {reason} {remedy}") from None
    return folder


def _unreachable(url: str) -> str | None:
    """TFDS has no time limit, and neither has a look-up of a host name, hence the thread."""
    answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def ask() -> None:
        try:
            urllib.request.urlopen(
                urllib.request.Request(url, method="HEAD"), timeout=_PATIENCE
            ).close()
            answers.put(None)
        except OSError as error:
            answers.put(None if isinstance(error, urllib.error.HTTPError) else str(error))

    threading.Thread(target=ask, daemon=True).start()
    try:
        return answers.get(timeout=_PATIENCE)
    except queue.Empty:
        return f"no answer in {_PATIENCE} s"


def _read(folder: Path, emnist_config: str) -> Dataset:
    for archive in folder.glob("*.zip"):  # EMNIST's, which holds every variant.
        with archives.unpacked(archive, f"emnist-{emnist_config}-") as variant:
            return files.read(variant, Columns())
    return files.read(folder, Columns())


def _prepared(name: str) -> Dataset:
    tfds = _library()
    try:
        builder = tfds.builder(name)
    except Exception:  # An unknown name, configuration or version each has its own kind.
        raise SettingError(
            f"The data {name!r} is not a file, a folder or a name in tensorflow-datasets. "
            f"{suggest(name, ['mnist_5k', *DOWNLOADED])}"
        ) from None
    require(
        builder.is_prepared() and builder.info.file_format.value == "array_record",
        f"tensorflow-datasets has not prepared {name} as ArrayRecord. Do that once, where "
        f'tensorflow-cpu is installed: tfds.builder("{name}", file_format="array_record")'
        ".download_and_prepare(). TFDS_DATA_DIR says where it is kept.",
    )
    keys, splits = builder.info.supervised_keys, builder.info.splits
    require(
        keys and all(isinstance(key, str) for key in keys) and "train" in splits,
        f"{name} has no training split of inputs and labels.",
    )
    test = next((split for split in ("test", "validation") if split in splits), None)
    parts = [_prepared_split(builder, split) if split else None for split in ("train", test)]
    assert parts[0] is not None
    return assemble(parts[0], parts[1], name)


def _prepared_split(builder: Any, split: str) -> Part:
    source, (inputs, labels) = builder.as_data_source(split), builder.info.supervised_keys[:2]
    parts = []
    for start in range(0, len(source), _AT_ONCE):
        samples = source.__getitems__(range(start, min(start + _AT_ONCE, len(source))))
        shapes = {np.shape(sample[inputs]) for sample in samples}
        require(len(shapes) == 1, f"The inputs of {builder.name} differ in size.")
        parts.append(Part(*(np.array([s[key] for s in samples]) for key in (inputs, labels))))
    return Part.join(parts)
