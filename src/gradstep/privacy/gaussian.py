"""Random bits to Gaussian noise, by the Box-Muller transform, as a loop that Numba vectorises.

A call into the maths library would keep the loop scalar, so the logarithm, sine and cosine are
Taylor series, taken as far as float32 can tell.
"""

import math
from typing import Any

import numpy as np
from numba import njit, types

from gradstep.kernels.cpu.loops import cached

f32 = np.float32


def _add_noise(values: Any, radii: Any, angles: Any, deviation: Any) -> None:
    """Takes 62 random bits for the radius of each pair of values, and 32 for its angle.

    The radius reaches 9.3 deviations. From the usual 24 bits it would never pass 5.8, and that
    missing tail would count against delta.
    """
    pairs = len(radii)
    first, second = values[:pairs], values[pairs:]
    words = radii.view(np.int32)  # lanes of 64 bits would halve the width of the vectors
    for i in range(pairs):
        # Uniform in (0, 1], as 2^exponent * m with m near 1. Then log m = 2 atanh s.
        high, low = (
            np.int32(words[2 * i + 1] >> 1 & 0x7FFFFFFF),
            np.int32(words[2 * i] & 0x7FFFFFFF),
        )
        uniform = (f32(high) + (f32(low) + f32(0.5)) * f32(2.0**-31)) * f32(2.0**-31)
        bits = f32(uniform).view(np.int32)
        exponent = np.int32(bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2)
        m = np.int32(bits - (exponent << 23)).view(f32)
        s = (m - f32(1)) / (m + f32(1))
        t = s * s
        atanh = s * (
            f32(1) + t * (f32(1 / 3) + t * (f32(1 / 5) + t * (f32(1 / 7) + t * f32(1 / 9))))
        )
        radius = deviation * np.sqrt(
            abs(f32(2 * math.log(2)) * f32(np.int32(exponent)) + f32(4) * atanh)
        )

        # An angle in the right half of the circle. Its last bit mirrors it to the left.
        x = f32(angles[i] | 1) * f32(math.pi * 2.0**-32)
        y, sine, cosine = x * x, f32(1), f32(1)
        for k in 12, 10, 8, 6, 4, 2:
            sine = f32(1) - sine * y * f32(1 / (k * (k + 1)))
            cosine = f32(1) - cosine * y * f32(1 / (k * (k - 1)))
        first[i] += radius * sine * x
        second[i] += radius * (cosine if angles[i] & 1 else -cosine)


_SIGNATURE = types.void(types.float32[::1], types.int64[::1], types.int32[::1], types.float32)
add_noise = cached(njit, _add_noise, _SIGNATURE, nogil=True, fastmath={"contract"})
