"""NumPy archives, read without pickles. Whatever is wrong with them raises a `ValueError`."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradstep.recipes.data import brightness
from gradstep.recipes.data.images import Omission
from gradstep.recipes.data.limits import MAX_BYTES, MAX_SIDE
from gradstep.recipes.data.sources import Arrays, Split, TestSet

# The names of the images and of their labels, in lower case. They cover Keras and MedMNIST.
_TRAIN = (
    ("x_train", "train_images", "train_x", "images", "x", "data", "arr_0"),
    ("y_train", "train_labels", "train_y", "labels", "label", "y", "target", "targets", "arr_1"),
)
_TEST = ("x_test", "test_images", "test_x"), ("y_test", "test_labels", "test_y")


def find(path: Path) -> Split:
    try:
        with zipfile.ZipFile(path) as members:
            if sum(member.file_size for member in members.infolist()) > MAX_BYTES:
                raise ValueError(f"it is too large: the limit is {MAX_BYTES // 2**30} GiB unpacked")
        with np.load(path, allow_pickle=False) as archive:
            train, test = _read(path, archive, *_TRAIN), _read(path, archive, *_TEST)
            if train is None:
                raise ValueError(
                    f"it holds {', '.join(archive) or 'nothing'}, "
                    f"and the images must be named one of {', '.join(_TRAIN[0])}"
                )
            if not _key(archive, _TRAIN[1]):
                _refuse_stray_labels(archive, len(train))
            if test and _key(archive, _TRAIN[1]) and not _key(archive, _TEST[1]):
                raise ValueError("it has labels for only one of its training and test sets")
            used = [_key(archive, names) for names in (*_TRAIN, *(_TEST if test else ()))]
            omissions = tuple(Omission(f"the array {key}") for key in archive if key not in used)
    except (EOFError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    train = replace(train, omissions=omissions)
    return train, TestSet(f"in {path}", lambda: test) if test else None


def _read(
    path: Path, archive: Mapping[str, Any], image_keys: Sequence[str], label_keys: Sequence[str]
) -> Arrays | None:
    images, labels = _key(archive, image_keys), _key(archive, label_keys)
    if images is None:
        return None
    pixels = _bytes(_channels_first(np.asarray(archive[images])))
    given = np.asarray(archive[labels]) if labels else np.zeros(len(pixels))
    return Arrays(path, pixels, _labels(given, len(pixels)))


def _refuse_stray_labels(archive: Mapping[str, Any], count: int) -> None:
    for name in archive:
        values = np.asarray(archive[name])
        if values.shape in ((count,), (count, 1)) and values.dtype.kind in "biuSU":
            raise ValueError(
                f"{name} looks like labels: name them one of {', '.join(_TRAIN[1])}, or leave "
                "them out"
            )


def _key(archive: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((key for name in names for key in archive if key.lower() == name), None)


def _channels_first(images: NDArray[Any]) -> NDArray[Any]:
    stored = images.shape
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and stored[3] in (1, 3):
        images = images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.size:
        raise ValueError(
            f"its images have the shape {stored}, and must be NxHxW, NxHxWxC or NxCxHxW, "
            "with 1 or 3 channels and no axis empty"
        )
    if max(images.shape[2:]) > MAX_SIDE:
        raise ValueError(f"its images are too large: the limit is {MAX_SIDE} pixels a side")
    return images


def _bytes(images: NDArray[Any]) -> NDArray[np.uint8]:
    kind, width = images.dtype.kind, images.dtype.itemsize
    white = 1 if kind in "bf" else 2**16 - 1 if (kind, width) == ("u", 2) else 255
    if kind not in "bfiu" or not 0 <= images.min() <= images.max() <= white:
        raise ValueError(
            f"its images are {images.dtype}, and not all values lie between 0 and {white}: "
            "save them as uint8, or as floats from 0 to 1"
        )
    if images.dtype != np.uint8:
        images = np.rint(images * np.float32(255 / white)).astype(np.uint8)
    brightness.check("its images", [brightness.Levels.of(images)], sixteen_bit=white > 255)
    return images


def _labels(labels: NDArray[Any], count: int) -> NDArray[Any]:
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"it has {count} images, but labels of the shape {labels.shape}")
    labels = labels.reshape(count)
    if labels.dtype.kind == "S":
        return np.char.decode(labels, "utf-8", "backslashreplace")
    if labels.dtype.kind == "U":
        return labels
    if labels.dtype.kind not in "bfiu" or not np.isfinite(labels).all() or (labels % 1).any():
        raise ValueError("its labels must be whole numbers or text")
    return labels.astype(np.int64)
