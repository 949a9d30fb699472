"""From a path to images in memory, whichever way they are kept."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gradstep.recipes.data import classes, folders, idx, npz
from gradstep.recipes.data.images import Images, Omission
from gradstep.recipes.data.sources import Arrays, Source, Split


def load(path: Path | None, size: int | None = None) -> Images:
    """The training set at `path`, or scikit-learn's bundled digits if there is no path."""
    source, test_set = _find(path)
    if test_set:
        unused = Omission(f"the test set {test_set.name}")
        source = replace(source, omissions=(*source.omissions, unused))
    return source.read(source.shape(size), np.unique(source.labels))


def load_with_held_out(
    path: Path | None, size: int | None = None, all_classes: bool = False, conditional: bool = False
) -> tuple[Images, Images]:
    """Images to train on, and the test set beside them or else a fixed fifth of them.

    Unless `all_classes` are asked for, the held-out images alone decide the shape and the classes.
    Otherwise one training image in colour, or with a label of its own, would show in the model.
    """
    source, test_set = _find(path)
    train, test = hold_out(source, test_set.open() if test_set else None)
    shape, labels = test.shape(size), np.unique(test.labels)
    if isinstance(train, Arrays) and train.shape(size) != shape:
        theirs, ours = ("x".join(map(str, x.items.shape[1:])) for x in (test, train))
        raise ValueError(
            f"{test.origin} holds test images of {theirs}, and the training set {ours}"
        )
    if all_classes:
        if test_set:
            test = classes.match_test_set(test, train, conditional)
        channels, height, width = map(max, shape, train.shape(size))
        shape, labels = (channels, height, width), np.union1d(test.labels, train.labels)
    else:
        names = [str(label) for label in labels]
        train = classes.match(train, names)
        if len(names) > 1:  # a test set without labels has no classes to compare
            classes.check(train, names, test_set is not None)
    return train.read(shape, labels), test.read(shape, labels)


def hold_out(train: Source, test: Source | None) -> tuple[Source, Source]:
    if test is not None:
        return train, test
    if len(train) < 5:
        raise ValueError(
            f"{train.origin} has too few images to hold a fifth of them out: {len(train)}, of 5"
        )
    # Shuffled, since files are often sorted by class. numpy never changes this generator.
    held = np.random.RandomState(0).permutation(len(train)) < len(train) // 5
    return train[~held], train[held]


def _find(path: Path | None) -> Split:
    if path is None:
        return _digits(), None
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if path.is_dir():
        return idx.find(path) if idx.holds_images(path) else folders.find(folders.scan(path))
    return npz.find(path) if path.suffix.lower() == ".npz" else idx.find(path)


def _digits() -> Arrays:
    from sklearn.datasets import load_digits  # slow to import, and only this source needs it

    digits = load_digits()
    pixels = np.rint(digits.images[:, None] * (255 / 16)).astype(np.uint8)
    return Arrays(Path("scikit-learn's digits"), pixels, digits.target)
