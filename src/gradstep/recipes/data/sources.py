"""Images that have been found but not yet brought to one shape: in an array, or in files."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from gradstep.recipes.data import decoding
from gradstep.recipes.data.images import Images
from gradstep.recipes.data.limits import MAX_BYTES
from gradstep.recipes.layers import Shape

DEFAULT_SIDE = 32


@dataclass(frozen=True)
class Source(ABC):
    origin: Path
    items: NDArray[Any]
    labels: NDArray[Any]  # as the source spells them

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: NDArray[Any]) -> Self:
        return replace(self, items=self.items[chosen], labels=self.labels[chosen])

    def shape(self, size: int | None) -> Shape:
        """The shape that suits these images, or with `size` a square of that side."""
        own = self._own_shape()
        return own if size is None else (own[0], size, size)

    def read(self, shape: Shape, classes: NDArray[Any]) -> Images:
        """Labels are compared as text. An image of none of the `classes` gets the label -1."""
        numbers = {str(name): number for number, name in enumerate(classes)}
        labels = torch.tensor([numbers.get(str(label), -1) for label in self.labels])
        return Images(torch.from_numpy(self.pixels(shape)), labels, list(numbers))

    def pixels(self, shape: Shape) -> NDArray[np.uint8]:
        if len(self) * math.prod(shape) > MAX_BYTES:
            raise ValueError(
                f"{self.origin} is too large: {len(self):,} images of {shape[1]}x{shape[2]} are "
                f"past the limit of {MAX_BYTES // 2**30} GiB, so choose a smaller --size"
            )
        pixels = np.empty((len(self), *shape), np.uint8)
        for index, item in enumerate(_slowly(self.items, "scaling")):
            pixels[index] = self._fit(item, shape)
        return pixels

    @abstractmethod
    def _own_shape(self) -> Shape: ...

    @abstractmethod
    def _fit(self, item: Any, shape: Shape) -> NDArray[np.uint8]: ...


class Arrays(Source):
    """`items` holds bytes, indexed by image, channel, row and column."""

    def pixels(self, shape: Shape) -> NDArray[np.uint8]:
        if shape == self._own_shape():
            return np.ascontiguousarray(self.items)
        return super().pixels(shape)

    def _own_shape(self) -> Shape:
        _, channels, height, width = self.items.shape
        return channels, height, width

    def _fit(self, item: NDArray[np.uint8], shape: Shape) -> NDArray[np.uint8]:
        return decoding.fit(
            Image.fromarray(item[0] if len(item) == 1 else item.transpose(1, 2, 0)), shape
        )


class Files(Source):
    """`items` holds a header for each file."""

    @classmethod
    def of(cls, origin: Path, paths: Sequence[Path], labels: Sequence[str]) -> Self:
        """Reads all headers first, so that an oversized file is refused before the long part."""
        headers = map(decoding.read_header, _slowly(paths, "checking"))
        return cls(origin, np.fromiter(headers, object), np.array(labels))

    def _own_shape(self) -> Shape:
        side = min(DEFAULT_SIDE, max(header.shorter_side for header in self.items))
        return max(header.channels for header in self.items), side, side

    def _fit(self, item: decoding.Header, shape: Shape) -> NDArray[np.uint8]:
        return decoding.read(item.path, shape)


# A training set, and a way to its test set if it has one. Only a recipe that evaluates takes it.
Split = tuple[Source, Callable[[], Source | None]]


def _slowly(items: Any, doing: str) -> Iterable[Any]:
    """A bar that shows only in a terminal, and only once the wait has become long."""
    bar: Iterable[Any] = tqdm(items, doing, unit="image", delay=2, leave=False, disable=None)
    return bar
