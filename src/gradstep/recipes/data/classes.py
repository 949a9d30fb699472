"""Matches the classes of a training set and its held-out set, or refuses them.

In a private run the held-out set is public, so errors may name its classes. They never name a
training image's label, or count such images.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gradstep.recipes.data import folders
from gradstep.recipes.data.sources import Files, Source

_FEW = 20  # so many odd images say nothing about how a small data set is labelled


def match(source: Source, names: list[str]) -> Source:
    """Respells the labels as in `names`. Each new label depends on its old one alone."""
    return replace(source, labels=np.array(respell(map(str, source.labels), names)))


def match_test_set(test: Source, train: Source, conditional: bool) -> Source:
    """For a run that is not private. A conditional model cannot be judged on an unseen class."""
    names = [str(label) for label in np.unique(train.labels)]
    if test.labels.dtype.kind == "U":  # numbers have one spelling, and keep their order
        test = match(test, names)
    if conditional and (unseen := sorted(set(map(str, test.labels)) - set(names))):
        raise ValueError(
            f"--conditional needs a test set with the training set's classes ({listed(names)}), "
            f"and {test.origin} has {listed(unseen)}"
        )
    return test


def check(train: Source, names: list[str], own_test_set: bool) -> None:
    """Raises if the matched private training set plainly has other classes than `names`."""
    if own_test_set and isinstance(train, Files):
        # Empty folders count, so that the answer is the same without any one image.
        found = [folders.as_text(path.name) for path in train.origin.iterdir() if path.is_dir()]
        if missing := sorted(set(names) - {".", *respell(found, names)}):
            raise ValueError(
                f"{train.origin} has no folder for the held-out classes {listed(missing)}: give "
                "each class one name in both sets, or an empty folder if it has no training images"
            )
    # A fifth that was held out by chance may miss rare classes, but cannot misname any.
    allowed = len(train) // 2
    if own_test_set:
        allowed = min(allowed, max(_FEW, len(train) // 20))
    if np.isin(train.labels, names, invert=True).sum() > allowed:
        raise ValueError(
            f"too many training images in {train.origin} would be left out, because they are of "
            f"none of the held-out classes ({listed(names)}): label both sets alike, and hold out "
            "some images of every class"
        )


def listed(names: Iterable[str]) -> str:
    """For a terminal, which would obey a control character in a name."""
    return ", ".join(name if name.isprintable() else repr(name) for name in names)


def respell(labels: Iterable[str], names: list[str]) -> list[str]:
    """Where two names differ only in case or form, such as a and A, a label must be exact."""
    uses = Counter(map(_folded, names))
    spelling = {_folded(name): name for name in names if uses[_folded(name)] == 1}
    return [spelling.get(_folded(label), label) for label in labels]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold()).strip()
