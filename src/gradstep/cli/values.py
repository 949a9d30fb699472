"""From an option's text to its value, or to an error that says what would do."""

import math
import os
from argparse import ArgumentTypeError
from pathlib import Path

from gradstep.recipes.settings import LossScale


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 10**9:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to 10^9")
    return int(text)


def examples(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 10**15:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to 10^15")
    return int(text)


def positive(text: str) -> float:
    if not 0 < _number(text) < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def delta(text: str) -> float:
    if not 0 < _number(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a number above 0 and below 1")
    return float(text)


def rate(text: str) -> float:
    if not 0 < _number(text) <= 1:
        raise ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1")
    return float(text)


def loss_scale(text: str) -> LossScale:
    match text.lower():
        case "auto":
            return "auto"
        case "dynamic":
            return "dynamic"
        case "none":
            return None
    if not 0 < _number(text) < math.inf:
        raise ArgumentTypeError(f"{text!r} is not auto, dynamic, none or a positive number")
    return float(text)


def seed(text: str) -> int:
    if not text.isdecimal() or len(text) > 1000:
        # Not quoted, because a private run's seed is a secret, and so is a near miss.
        raise ArgumentTypeError("it must be a whole number from 0 up, of at most 1000 digits")
    return int(text)


def path(text: str) -> Path:
    if not text:  # usually an unset shell variable, which Path would read as "."
        raise ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))  # shells leave the ~ in --out=~/x alone


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
