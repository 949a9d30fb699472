"""Privacy figures as text. More epsilon and more noise are both the safe side."""

import math
from decimal import ROUND_CEILING, Context


def round_up(value: float) -> str:
    """Four significant digits, which never read back as less than `value`."""
    if math.isinf(value):
        return "inf"
    # From the shortest decimal, so that 0.1 is not raised for its error in binary.
    rounded = Context(prec=4, rounding=ROUND_CEILING).create_decimal(repr(value))
    return f"{float(rounded):g}"
