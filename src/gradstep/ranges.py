"""The values that arguments may take."""

import math
from typing import Any, NamedTuple


class Range(NamedTuple):
    """An interval. `ends` says which of its bounds belong to it."""

    low: float
    high: float
    ends: str = "[)"

    def check(self, name: str, value: Any) -> float:
        number = value
        if type(value) is not float:
            if isinstance(value, str | bool) or not hasattr(value, "__float__"):
                raise TypeError(f"{name} must be a number, not {value!r}")
            number = float(value)
        low, high, ends = self
        if (
            low < number < high
            or (number, ends[0]) == (low, "[")
            or (number, ends[1]) == (high, "]")
        ):
            return number  # type: ignore[no-any-return]
        negative = " (it is negative)" if number < 0 <= low else ""
        raise ValueError(
            f"{name} must be in {ends[0]}{low:g}, {high:g}{ends[1]}, not {number!r}{negative}"
        )


FINITE = Range(-math.inf, math.inf, "()")
NOT_NEGATIVE = Range(0, math.inf)
POSITIVE = Range(0, math.inf, "()")
BELOW_ONE = Range(0, 1)
FRACTION = Range(0, 1, "[]")
CLIP_NORM = Range(0, math.inf, "(]")


def check_count(name: str, value: Any, least: int = 1) -> int:
    if Range(least, math.inf).check(name, value) != int(value):
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(value)
