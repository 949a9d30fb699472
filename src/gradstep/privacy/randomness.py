"""Noise and samples from AES-256 in counter mode. torch's generators are never asked."""

import hashlib
import os

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.extras import require

_PAIRS = 2**15  # of noise values at a time, so that their random bits stay in the cache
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
        """Adds Gaussian noise to a flat tensor of even length."""
        for part in values.split(2 * _PAIRS):
            if part.is_cpu and part.dtype is torch.float32:
                self._add_noise(part, deviation)
                continue
            # Float32 noise would leave a float64's last bits bare, so finer noise covers those.
            for fineness in (1, 2.0**-20, 2.0**-40) if part.dtype is torch.float64 else (1,):
                noise = torch.zeros(len(part), dtype=torch.float32, device="cpu")
                self._add_noise(noise, 1)
                part.add_(noise.to(part.device), alpha=deviation * fineness)

    def _add_noise(self, values: Tensor, deviation: float) -> None:
        from gradstep.privacy import gaussian  # which compiles

        pairs = len(values) // 2
        radii, angles = np.split(self._bytes(12 * pairs), [8 * pairs])
        gaussian.add_noise(values.numpy(), radii.view(np.int64), angles.view(np.int32), deviation)

    def _bytes(self, count: int) -> NDArray[np.uint8]:
        room = np.empty(count + 15, np.uint8)  # the library asks for a block to spare
        self._encryptor.update_into(_ZEROS[:count], room)
        return room[:count]
