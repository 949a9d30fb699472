"""Noise and samples from AES-256 in counter mode. torch's generators are never asked."""

import hashlib
import math
import os

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.extras import require

_PAIRS = 2**17  # of noise values at a time, so that the temporaries stay in the cache
_ZEROS = memoryview(bytes(12 * _PAIRS))


class Stream:
    """The random numbers of one lot or one release.

    Without a seed the key comes fresh from the operating system, so there is none to save, and
    none for a forked process to repeat.
    """

    def __init__(self, seed: int | None, purpose: str, number: int) -> None:
        ciphers = require("cryptography.hazmat.primitives.ciphers", "privacy")
        label = f"gradstep {purpose} {number} {seed}".encode()
        key = os.urandom(32) if seed is None else hashlib.sha256(label).digest()
        cipher = ciphers.Cipher(ciphers.algorithms.AES(key), ciphers.modes.CTR(bytes(16)))
        self._encryptor = cipher.encryptor()

    def sample(self, population: int, expected: float) -> list[int]:
        """Takes each index independently, with a chance of at most `expected / population`."""
        numerator, denominator = expected.as_integer_ratio()
        threshold = np.uint64((numerator << 63) // (denominator * population))
        found: list[int] = []
        for start in range(0, population, _PAIRS):
            words = self._bytes(8 * min(_PAIRS, population - start)).view(np.uint64)
            found += (start + np.flatnonzero(words >> np.uint64(1) < threshold)).tolist()
        return found

    def add_noise(self, values: Tensor, deviation: float) -> None:
        """Adds Gaussian noise to a flat tensor of even length, by the Box-Muller transform.

        The radius comes from 63 bits, which reach 9.4 deviations. From the usual 24, the noise
        would never pass 5.8, and that missing tail would count against delta.
        """
        for part in values.split(2 * _PAIRS):
            pairs = len(part) // 2
            bits = torch.from_numpy(self._bytes(12 * pairs)).to(part.device)
            radius = bits[: 8 * pairs].view(torch.int64).to(part.dtype)
            radius.abs_().add_(0.5).mul_(2.0**-63).log_().mul_(-2).sqrt_()
            angle = bits[8 * pairs :].view(torch.int32).to(part.dtype).mul_(math.pi * 2.0**-31)
            part[:pairs].addcmul_(radius, angle.cos(), value=deviation)
            part[pairs:].addcmul_(radius, angle.sin_(), value=deviation)

    def _bytes(self, count: int) -> NDArray[np.uint8]:
        room = np.empty(count + 15, np.uint8)  # the library asks for a block to spare
        self._encryptor.update_into(_ZEROS[:count], room)
        return room[:count]
