"""Refuses images that use too little of their type's range, such as 12 bits of 16.

The type alone says what white is. A scale that was guessed from the values would hang on a single
image, and could differ between a training set and its test set.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# As bytes: the white of 12 bits in 16, and that of 14.
_NEARLY_BLACK, _DIM = 16, 64


class Levels(NamedTuple):
    """Of some images, as bytes and before they are scaled."""

    brightest: int
    is_flat: bool  # each is of one colour, so that there is no picture to lose

    @classmethod
    def of(cls, pixels: NDArray[np.uint8]) -> "Levels":
        """The last two axes are the rows and columns."""
        most = pixels.max((-2, -1))
        return cls(int(most.max()), bool((most == pixels.min((-2, -1))).all()))


def check(images: str, levels: list[Levels], sixteen_bit: bool) -> None:
    brightest = max(each.brightest for each in levels)
    if sixteen_bit and brightest <= _DIM:
        raise ValueError(
            f"{images} would be nearly black, since white is 65,535 in 16 bits and none of their "
            "values is above a quarter of that: scale them to that range, or save them in 8 bits"
        )
    if brightest <= _NEARLY_BLACK and not all(each.is_flat for each in levels):
        raise ValueError(
            f"{images} would be nearly black, since none of their values is above a sixteenth of "
            "white: scale them so that white is 255, or 1 in floats"
        )
