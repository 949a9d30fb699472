"""Folders of image files, with or without a subfolder for each class."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from gradstep.recipes import filenames
from gradstep.recipes.data.decoding import SUFFIXES
from gradstep.recipes.data.sources import Files, Split

_TEST_SETS = "test", "val", "valid", "validation"  # in the order of preference
_CLUTTER = ".", "__MACOSX", "@eaDir"  # how hidden names start


def find(folder: Path) -> Split:
    train, test = splits(folder)
    source = files(train, list_images(train))
    return source, lambda: files(test, list_images(test)) if test else None


def splits(folder: Path) -> tuple[Path, Path | None]:
    """The folders of the training set and the test set. Beside other classes, "train" is one."""
    inside = subfolders(folder)
    if "train" not in inside or inside.keys() - {"train", *_TEST_SETS}:
        return folder, None
    refuse_loose(folder, "its training set")
    return inside["train"], next((inside[name] for name in _TEST_SETS if name in inside), None)


def refuse_loose(folder: Path, beside: str) -> None:
    if loose := [p for p in _visible(folder) if p.is_file() and p.suffix.lower() in SUFFIXES]:
        raise ValueError(
            f"{loose[0]} lies loose beside {beside}, and would be left out: move it into a "
            "subfolder, or away"
        )


def subfolders(folder: Path) -> dict[str, Path]:
    """Those that hold any image, by their names in lower case."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    return {
        path.name.lower(): path
        for path in _visible(folder)
        if path.is_dir() and any(_walk(path, above={folder.resolve()}))
    }


def list_images(folder: Path) -> list[Path]:
    """At any depth, and in an order that is the same on every file system."""
    paths = list(_walk(folder, above=set()))
    if not paths:
        raise ValueError(
            f"{folder} holds no IDX file named like train-images-idx3-ubyte[.gz], and no image "
            "such as a .png or .jpg (for an .npz, name the file itself)"
        )
    return paths


def files(folder: Path, paths: list[Path]) -> Files:
    """An image's class is its topmost subfolder. Those that lie loose form the class "."."""
    depth = len(folder.parts)
    labels = [as_text(path.parts[depth]) if len(path.parts) > depth + 1 else "." for path in paths]
    return Files.of(folder, paths, labels)


def as_text(name: str) -> str:
    """macOS stores an accent apart from its letter, and a name need not be valid UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link that leads back up
        return
    # A run's pictures are no data, or --out inside --data would change the data under the run.
    is_run = (folder / filenames.CHECKPOINT).exists()
    for path in _visible(folder):
        if path.is_dir():
            yield from _walk(path, above | {real})
        elif path.suffix.lower() in SUFFIXES and not (is_run and filenames.is_picture(path.name)):
            yield path


def _visible(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if not path.name.startswith(_CLUTTER))
    return sorted(paths, key=lambda path: as_text(path.name))
