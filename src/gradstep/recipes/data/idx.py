"""MNIST-style IDX files, gzipped or not. Whatever is wrong with them raises a `ValueError`."""

import gzip
import io
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gradstep.recipes.data import brightness
from gradstep.recipes.data.limits import MAX_BYTES, MAX_SIDE
from gradstep.recipes.data.sources import Arrays, Split, TestSet

_UNSIGNED_BYTE = 0x08
_CHUNK = 2**24
# train-images-idx3-ubyte.gz, train-images.idx3-ubyte, emnist-letters-train-labels-idx1-ubyte
_NAME = re.compile(r"(?!\.)(.*?)[-_.]?(images|labels)[-_.]idx\d[-_.][a-z]+(\.gz)?", re.IGNORECASE)


def holds_images(folder: Path) -> bool:
    return bool(_list(folder)["images"])


def find(path: Path) -> Split:
    """The data set in a folder, or the one that a file of images belongs to."""
    test = _find_test_set(path)
    return _read_pair(path), TestSet(str(test), lambda: _read_pair(test)) if test else None


def _read_pair(path: Path) -> Arrays:
    images_file, labels_file = _find_pair(path)
    images, labels = _read(images_file, dimensions=3), _read(labels_file, dimensions=1)
    if len(images) != len(labels):
        raise ValueError(
            f"{images_file} holds {len(images)} images, but {labels_file.name} "
            f"holds {len(labels)} labels"
        )
    brightness.check(f"the images in {images_file}", [brightness.Levels.of(images)], False)
    return Arrays(images_file, images[:, None], labels)


def _find_test_set(path: Path) -> Path | None:
    """The images named like those at `path`, but with t10k or test in place of train."""
    training, _ = _find_pair(path)
    images = _list(training.parent)["images"]
    before, train, after = _NAME.sub(r"\1", training.name).lower().rpartition("train")
    found = (images.get(before + word + after) for word in ("t10k", "test"))
    return next(filter(None, found), None) if train else None


def _list(folder: Path) -> dict[str, dict[str, Path]]:
    files: dict[str, dict[str, Path]] = {"images": {}, "labels": {}}
    # Sorted, so that an unpacked file is preferred to the archive beside it.
    for file in sorted(folder.iterdir()):
        if (match := _NAME.fullmatch(file.name)) and file.is_file():
            files[match[2].lower()].setdefault(match[1].lower(), file)
    return files


def _find_pair(path: Path) -> tuple[Path, Path]:
    files = _list(path if path.is_dir() else path.parent)
    if path.is_dir():
        prefix = _training_set(path, files["images"])
        images = files["images"][prefix]
    elif (match := _NAME.fullmatch(path.name)) and match[2].lower() == "images":
        prefix, images = match[1].lower(), path
    else:
        raise ValueError(
            f"{path} is neither a folder nor named like train-images-idx3-ubyte or data.npz"
        )
    if prefix not in files["labels"]:
        raise ValueError(f"{images} has no *labels-idx1-ubyte file of the same prefix beside it")
    return images, files["labels"][prefix]


def _training_set(folder: Path, images: dict[str, Path]) -> str:
    prefixes = [prefix for prefix in images if "train" in prefix] or list(images)
    if len(prefixes) > 1:
        names = ", ".join(images[prefix].name for prefix in prefixes)
        raise ValueError(f"{folder} holds several data sets; pass one of these files: {names}")
    return prefixes[0]


def _read(path: Path, dimensions: int) -> NDArray[np.uint8]:
    with path.open("rb") as file:
        # By content, because browsers unpack a download and keep its name.
        gzipped = file.peek(2).startswith(b"\x1f\x8b")
        try:
            return _parse(gzip.GzipFile(fileobj=file) if gzipped else file, dimensions)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a truncated or corrupt gzip file: {error}") from error
        except ValueError as error:
            raise ValueError(f"{path} {error}") from error


def _parse(stream: io.BufferedIOBase, dimensions: int) -> NDArray[np.uint8]:
    magic, expected = _take(stream, 4, "magic number"), bytes([0, 0, _UNSIGNED_BYTE, dimensions])
    if magic != expected:
        raise ValueError(
            f"has the magic number 0x{magic.hex()}, not the 0x{expected.hex()} "
            f"of an IDX file of {dimensions}-dimensional unsigned bytes"
        )
    shape = struct.unpack(f">{dimensions}I", _take(stream, 4 * dimensions, "header"))
    size, claim = math.prod(shape), " x ".join(map(str, shape))
    if size == 0:
        raise ValueError(f"is empty: its header says {claim}")
    if size > MAX_BYTES or any(side > MAX_SIDE for side in shape[1:]):
        raise ValueError(
            f"is too large: its header says {claim}, and the limits are "
            f"{MAX_SIDE} pixels a side and {MAX_BYTES // 2**30} GiB"
        )
    content = _take(stream, size, "data")
    if stream.read(1):  # reaching the end also makes gzip verify its checksum
        raise ValueError(f"is longer than the {claim} bytes that its header says")
    return np.frombuffer(content, dtype=np.uint8).reshape(shape)


def _take(stream: io.BufferedIOBase, size: int, what: str) -> bytearray:
    # In chunks, so that memory follows the file's true size and not its header's claim.
    content = bytearray()
    while len(content) < size:
        chunk = stream.read(min(_CHUNK, size - len(content)))
        if not chunk:
            raise ValueError(f"is truncated: {len(content)} of the {size} bytes of its {what}")
        content += chunk
    return content
