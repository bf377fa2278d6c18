"""Images in a folder for each class."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fljax.data.assembly import Part, assemble, by_split, split_named_in
from fljax.data.dataset import MAX_BYTES, Dataset
from fljax.values import SettingError, require

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_LAYOUT = "Put each class's images in a folder of its own, as in train/cat/1.png."


def matches(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES


def read(files: Sequence[Path], root: Path) -> Dataset:
    depth = len(root.parts)
    splits = [split for split in by_split(files, lambda file: file.parts[depth:-2]) if split]
    loose = (
        [file for file in files if not split_named_in(file.parts[depth:-2])] if splits[1:] else []
    )
    require(not loose, f"{loose[:1] and loose[0]} is in no class of a split. {_LAYOUT}")
    for split in splits:
        other = next((file for file in split if file.parts[:-2] != split[0].parts[:-2]), None)
        require(not other, f"{split[0]} and {other} do not lie in sibling folders. {_LAYOUT}")
    classes = {file.parts[-2] for split in splits for file in split}
    require(
        len(classes) > 1 and not all(split_named_in([name]) for name in classes),
        f"The images' folders are {', '.join(sorted(classes))}, which are no classes. {_LAYOUT}",
    )
    pixels, parts = _pixels([file for split in splits for file in split]), []
    for split in splits:
        names = np.array([file.parts[-2] for file in split])
        is_numeric = all(name.isdecimal() and len(name) < 10 for name in classes)
        parts.append(Part(pixels[: len(split)], names.astype(int) if is_numeric else names))
        pixels = pixels[len(split) :]
    return assemble(parts[0], parts[1] if parts[1:] else None, str(root), renumber=True)


def _pixels(files: Sequence[Path]) -> np.ndarray:
    """All in colour, unless all are grey."""
    size = decode(files[0]).shape[:2]
    require(
        3 * len(files) * size[0] * size[1] <= MAX_BYTES,
        f"{len(files):,} images of {size[0]}×{size[1]} are above the limit of "
        f"{MAX_BYTES >> 30} GiB. Make them smaller.",
    )
    pixels = np.empty((len(files), *size, 1), np.uint8)
    for index, file in enumerate(files):
        image = decode(file)
        require(
            image.shape[:2] == size,
            f"{file} is {image.shape[0]}×{image.shape[1]}, but {files[0]} is "
            f"{size[0]}×{size[1]}. Give all images one size.",
        )
        if image.shape[2] > pixels.shape[3]:
            pixels = np.repeat(pixels, 3, axis=3)
        pixels[index] = image
    return pixels


def decode(file: Path, *, with_opacity: bool = False) -> np.ndarray:
    """Bytes, `[height, width, 1 or 3]`, on a white ground or else with the opacity last."""
    try:
        with Image.open(file, formats=_FORMATS) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # `convert` would clip them at 255.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
            if image.mode in ("I", "F"):
                raise ValueError("its pixels have 32 bits")
            if image.has_transparency_data and not with_opacity:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return np.atleast_3d(np.asarray(image.convert(mode + "A" * with_opacity)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SettingError(f"Cannot read the image {file}: {error}.") from None
