"""Noise and samples from AES-256 in counter mode. torch's generators are never asked."""

import hashlib
import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.extras import require
from gradstep.kernels import backends

_PIECE = 2**16  # noise values at a time, so that their random bits stay in the cache
_BYTES = 6  # of the keystream, for each value
_ZEROS = memoryview(bytes(_BYTES * _PIECE))
_UPLOAD = 2**8 * _PIECE  # values whose bits travel to a device together, in 96 MB
_IN_FLIGHT = 2  # uploads
_THREADS = 8  # that fill one


class Stream:
    """The random numbers of one lot or one release.

    Without a seed the key comes fresh from the operating system, so there is none to save, and
    none for a forked process to repeat. Counter mode can start anywhere, so each thread makes its
    own stretch of the keystream, and their number changes no bit.
    """

    def __init__(self, seed: int | None, purpose: str, number: int) -> None:
        self._ciphers = require("cryptography.hazmat.primitives.ciphers", "privacy")
        label = f"gradstep {purpose} {number} {seed}".encode()
        self._key = os.urandom(32) if seed is None else hashlib.sha256(label).digest()
        self._used = 0  # bytes
        self._uploads = deque[Any]()  # their events

    def sample(self, population: int, expected: float) -> list[int]:
        """Takes each index independently, with a chance of at most `expected / population`."""
        numerator, denominator = expected.as_integer_ratio()
        threshold = np.uint64((numerator << 63) // (denominator * population))
        encryptor, size = self._encryptor(self._reserve(8 * population)), len(_ZEROS) // 8
        found: list[int] = []
        for start in range(0, population, size):
            words = _read(encryptor, 8 * min(size, population - start)).view(np.uint64)
            found += (start + np.flatnonzero(words >> np.uint64(1) < threshold)).tolist()
        return found

    def integer(self) -> int:
        """Of 63 bits."""
        return int.from_bytes(_read(self._encryptor(self._reserve(8)), 8).data) >> 1

    def add_noise(self, values: Tensor, deviation: float) -> None:
        """Adds Gaussian noise to a flat tensor of even length."""
        if values.dtype is torch.float32 and backends.numba_serves(values.device):
            return self._add_in_place(values.numpy(), deviation)
        # Float32 noise would leave a float64's last bits bare, so finer noise covers those.
        for part in values.split(_UPLOAD):
            for fineness in (1, 2.0**-20, 2.0**-40) if part.dtype is torch.float64 else (1,):
                part.add_(self._noise(len(part), part.device), alpha=deviation * fineness)

    def _add_in_place(self, values: NDArray[np.float32], deviation: float) -> None:
        from gradstep.privacy import gaussian, threads  # which compile

        offset = self._reserve(_BYTES * len(values))

        def add(first: int, end: int) -> None:
            encryptor = self._encryptor(offset + first * len(_ZEROS))
            for start in range(first * _PIECE, end * _PIECE, _PIECE):
                part = values[start : start + _PIECE]
                bits, cut = _read(encryptor, _BYTES * len(part)), 4 * len(part)
                gaussian.add_noise(
                    part, bits[:cut].view(np.int64), bits[cut:].view(np.int32), deviation
                )

        threads.share_out(add, -(-len(values) // _PIECE))

    def _noise(self, count: int, device: torch.device) -> Tensor:
        if backends.numba_serves(device):
            noise = np.zeros(count, np.float32)
            self._add_in_place(noise, 1)
            return torch.from_numpy(noise)
        whole, rest = self._upload(_BYTES * count, device).tensor_split(
            [count // _PIECE * len(_ZEROS) // 4]
        )
        pieces = whole.view(-1, len(_ZEROS) // 4), rest[None]
        return torch.cat([box_muller(words).flatten() for words in pieces if words.numel()])

    def _upload(self, size: int, device: torch.device) -> Tensor:
        """So many bytes of the keystream, as int32. The next are made while these travel."""
        overlaps = device.type not in ("cpu", "mps")  # MPS shares the memory of the host
        if len(self._uploads) == _IN_FLIGHT:
            self._uploads.popleft().synchronize()
        # Always a new buffer: torch does not reuse a pinned one before its transfer is done.
        words = torch.empty(size // 4, dtype=torch.int32, device="cpu", pin_memory=overlaps)
        fill = partial(self._fill, words.numpy().view(np.uint8), self._reserve(size))
        starts = range(0, size, len(_ZEROS))
        share = -(-len(starts) // _THREADS)
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(fill, (starts[i : i + share] for i in range(0, len(starts), share))))
        uploaded = words.to(device, non_blocking=overlaps)
        if overlaps:
            self._uploads.append(torch.accelerator.current_stream(device).record_event())
        return uploaded

    def _fill(self, buffer: NDArray[np.uint8], offset: int, starts: range) -> None:
        encryptor = self._encryptor(offset + starts[0])
        for start in starts:
            part = buffer[start : start + starts.step]
            part[:] = _read(encryptor, len(part))

    def _reserve(self, size: int) -> int:
        """Where a stretch of the keystream starts that nothing else will use."""
        start, self._used = self._used, self._used + size + -size % 16
        return start

    def _encryptor(self, offset: int) -> Any:
        ciphers, counter = self._ciphers, (offset // 16).to_bytes(16)
        return ciphers.Cipher(
            ciphers.algorithms.AES(self._key), ciphers.modes.CTR(counter)
        ).encryptor()


def _read(encryptor: Any, size: int) -> NDArray[np.uint8]:
    room = np.empty(size + 15, np.uint8)  # the library asks for a block to spare
    encryptor.update_into(_ZEROS[:size], room)
    return room[:size]


def box_muller(words: Tensor) -> Tensor:
    """What `gaussian.add_noise` makes of each row of random int32, in operations of any device."""
    pairs = words.shape[1] // 3
    radii, angles = words.split([2 * pairs, pairs], 1)
    low, high = (radii[:, ::2] & 0x7FFFFFFF).float(), (radii[:, 1::2] >> 1 & 0x7FFFFFFF).float()
    uniform = high.add_(low.add_(0.5), alpha=2.0**-31).mul_(2.0**-31)
    radius = uniform.log_().mul_(2).abs_().sqrt_()
    angle = (angles | 1).float().mul_(torch.pi * 2.0**-32)
    cosine = angle.cos().mul_((angles & 1).mul_(2).sub_(1))
    return torch.cat([angle.sin_().mul_(radius), cosine.mul_(radius)], 1)
