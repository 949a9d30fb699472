"""Labelled images in memory: where they come from, and batches of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.recipes import idx


@dataclass(frozen=True)
class Images:
    pixels: Tensor  # uint8, indexed by image, channel, row and column
    labels: Tensor  # int64, counting from 0 without gaps
    names: list[str]  # what the source calls each class

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.pixels.shape
        return channels, height, width

    def batches(self, size: int, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless full batches with pixels in [0, 1], shuffled anew for each epoch."""
        order = torch.empty(0, dtype=torch.int64)
        while True:
            while len(order) < size:
                order = torch.cat([order, torch.randperm(len(self.labels))])
            chosen, order = order[:size], order[size:]
            yield (self.pixels[chosen] / 255).to(dtype), self.labels[chosen]


def load(path: Path | None) -> Images:
    """The IDX data set at `path`, or scikit-learn's bundled digits if there is no path."""
    pixels, labels = _digits() if path is None else idx.read_data_set(path)
    names, classes = np.unique(labels, return_inverse=True)
    return Images(
        torch.from_numpy(pixels).unsqueeze(1), torch.from_numpy(classes), [str(n) for n in names]
    )


def _digits() -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    from sklearn.datasets import load_digits  # slow to import, and only this source needs it

    digits = load_digits()
    return np.rint(digits.images * (255 / 16)).astype(np.uint8), digits.target.astype(np.uint8)
