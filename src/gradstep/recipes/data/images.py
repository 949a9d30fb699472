"""Labelled images in memory, and which of them make up each batch."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradstep.recipes.layers import Shape


class Layout(NamedTuple):
    """All that a model needs to know of its data."""

    shape: Shape
    names: list[str]


class Omission(NamedTuple):
    """Something that lies among the data and is not read."""

    what: str
    detail: str = ""  # counts and names of files, which a private run does not show
    is_of_images: bool = (
        False  # it tells of images that are read, so a private run shows none of it
    )

    @classmethod
    def of(cls, what: str, paths: Sequence[Path], is_of_images: bool = False) -> "Omission":
        detail = f"{len(paths):,}, such as {paths[0]}" if paths[1:] else str(paths[0])
        return cls(what, detail, is_of_images)

    def describe(self, private: bool = False) -> str:
        return f"Left out {self.what}" + (
            f" ({self.detail})" if self.detail and not private else ""
        )


@dataclass(frozen=True)
class Images:
    pixels: Tensor  # uint8, indexed by image, channel, row and column
    labels: Tensor  # int64, counting from 0 without gaps, and -1 for a class that has no name
    names: list[str]  # what the source calls each class
    origin: str = ""
    omissions: tuple[Omission, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> Shape:
        _, channels, height, width = self.pixels.shape
        return channels, height, width

    def describe(self) -> str:
        channels, height, width = self.shape
        kind = "images" if channels == 1 else "colour images"
        classes = "1 class" if len(self.names) == 1 else f"{len(self.names):,} classes"
        return f"{len(self):,} {kind} of {height}x{width} in {classes}"

    def take(self, indices: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.pixels[indices].to(device), self.labels[indices].to(device)

    def batch_indices(self, number: int, size: int, seed: int) -> Tensor:
        """Batch `number` of an endless stream that is shuffled anew for each epoch.

        It depends on nothing but its arguments, so a resumed run has no position to restore.
        """
        epoch, start = divmod(number * size, len(self))
        pieces = []
        while size:
            pieces.append(_shuffled(len(self), seed, epoch)[start : start + size])
            epoch, start, size = epoch + 1, 0, size - len(pieces[-1])
        return torch.cat(pieces)


def fingerprint(*sets: Images) -> str:
    """Tells whether a run is resumed on the data that it began with, wherever that now lies."""
    digest = hashlib.sha256()
    for images in sets:
        digest.update(ascii((images.shape, images.names)).encode())
        digest.update(images.pixels.contiguous().numpy().data)
        digest.update(images.labels.numpy().data)
    return digest.hexdigest()


@functools.lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> Tensor:
    # numpy never changes this generator.
    return torch.from_numpy(np.random.RandomState([seed, epoch]).permutation(count))
