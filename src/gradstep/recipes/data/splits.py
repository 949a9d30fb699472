"""Tells the folders of a training set and a test set from those of classes, by their names."""

import re
from collections.abc import Iterable

_TRAIN = "training", "train"
# In the order of preference.
_HELD_OUT = "testing", "test", "val", "valid", "validation", "eval", "evaluation", "dev", "holdout"


def held_out_partners(name: str, others: Iterable[str]) -> list[str]:
    """Those named like a training set's `name` but for the one word, with the preferred first.

    So seg_train goes with seg_test, and train2017 with val2017, but no bullet_train with test_tube.
    """
    word = next((word for word in _TRAIN if word in _letters(name)), None)
    if word is None:
        return []
    before, _, after = _letters(name).rpartition(word)
    by_letters = [(_letters(other), other) for other in others]
    wanted = [before + word + after for word in _HELD_OUT]
    return [other for each in wanted for letters, other in by_letters if letters == each]


def is_train(name: str) -> bool:
    return name.lower() in _TRAIN


def is_held_out(name: str) -> bool:
    return name.lower() in _HELD_OUT


def mentions_a_set(name: str) -> bool:
    return bool(re.search("(?<![a-z])(train|test)", name.lower()))


def _letters(name: str) -> str:
    return re.sub(r"[\W\d_]", "", name.lower())
