"""Labelled images in memory: where they come from, and batches of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.recipes import idx

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Images:
    pixels: Tensor  # uint8, indexed by image, channel, row and column
    labels: Tensor  # int64, counting from 0 without gaps, and -1 for a class that has no name
    names: list[str]  # what the source calls each class

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.pixels.shape
        return channels, height, width

    def describe(self) -> str:
        _, height, width = self.shape
        return f"{len(self.labels):,} images of {height}x{width} in {len(self.names)} classes"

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
    pixels, labels = _read(path)
    return _images(pixels, labels, np.unique(labels))


def load_with_held_out(path: Path | None) -> tuple[Images, Images]:
    """Images to train on, and the test set beside them or else a fixed fifth of them.

    The classes are those of the held-out images. Otherwise one training image with a label of its
    own would show in the shape of the model.
    """
    pixels, labels = _read(path)
    if path is not None and (test_set := idx.find_test_set(path)):
        test_pixels, test_labels = _read(test_set)
        if test_pixels.shape[1:] != pixels.shape[1:]:
            size, expected = ("x".join(map(str, x.shape[1:])) for x in (test_pixels, pixels))
            raise ValueError(f"{test_set} holds images of {size}, and the training set {expected}")
    elif len(labels) < 5:
        raise ValueError(f"{path} has {len(labels)} images, too few to hold a fifth of them out")
    else:
        # Shuffled, since files are often sorted by class. numpy never changes this generator.
        held = np.random.RandomState(0).permutation(len(labels)) < len(labels) // 5
        test_pixels, test_labels = pixels[held], labels[held]
        pixels, labels = pixels[~held], labels[~held]
    names = np.unique(test_labels)
    return _images(pixels, labels, names), _images(test_pixels, test_labels, names)


def _images(pixels: Bytes, labels: Bytes, names: Bytes) -> Images:
    classes = np.where(np.isin(labels, names), np.searchsorted(names, labels), -1)
    return Images(
        torch.from_numpy(pixels).unsqueeze(1), torch.from_numpy(classes), [str(n) for n in names]
    )


def _read(path: Path | None) -> tuple[Bytes, Bytes]:
    return _digits() if path is None else idx.read_data_set(path)


def _digits() -> tuple[Bytes, Bytes]:
    from sklearn.datasets import load_digits  # slow to import, and only this source needs it

    digits = load_digits()
    return np.rint(digits.images * (255 / 16)).astype(np.uint8), digits.target.astype(np.uint8)
