"""From an option's text to its value, or to an error that says what would do."""

import math
import os
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from gradstep.recipes.settings import LossScale

TORCH_SEEDS = 2**32  # torch's CPU generator keeps 32 bits, so larger seeds would repeat these


def between(least: int, most: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most:,}")
        return int(text)

    return whole_number


count, examples = between(1, 10**9), between(1, 10**15)


def _such_that(fits: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not fits(_number(text)):
            raise ArgumentTypeError(f"{text!r} is not {wanted}")
        return float(text)

    return number


positive = _such_that(lambda x: 0 < x < math.inf, "a positive number")
not_negative = _such_that(lambda x: 0 <= x < math.inf, "a number from 0 up")
delta = _such_that(lambda x: 0 < x < 1, "a number above 0 and below 1")
rate = _such_that(lambda x: 0 < x <= 1, "a number above 0 and at most 1")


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
