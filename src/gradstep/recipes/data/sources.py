"""Images that have been found but not yet brought to one shape: in an array, or in files."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from gradstep.recipes.data import brightness, decoding
from gradstep.recipes.data.brightness import Levels
from gradstep.recipes.data.images import Images, Omission
from gradstep.recipes.data.limits import MAX_BYTES
from gradstep.recipes.layers import Shape

DEFAULT_SIDE = 32


@dataclass(frozen=True)
class Source(ABC):
    origin: Path
    items: NDArray[Any]
    labels: NDArray[Any]  # as the source spells them
    omissions: tuple[Omission, ...] = ()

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
        pixels = torch.from_numpy(self._pixels(shape))
        return Images(pixels, labels, list(numbers), str(self.origin), self.omissions)

    def _scaled(self, shape: Shape, fit: Callable[[Any], NDArray[np.uint8]]) -> NDArray[np.uint8]:
        if len(self) * math.prod(shape) > MAX_BYTES:
            raise ValueError(
                f"{self.origin} is too large: {len(self):,} images of {shape[1]}x{shape[2]} are "
                f"past the limit of {MAX_BYTES // 2**30} GiB, so choose a smaller --size"
            )
        pixels = np.empty((len(self), *shape), np.uint8)
        for index, item in enumerate(_slowly(self.items, "scaling")):
            pixels[index] = fit(item)
        return pixels

    @abstractmethod
    def _own_shape(self) -> Shape: ...

    @abstractmethod
    def _pixels(self, shape: Shape) -> NDArray[np.uint8]: ...


class Arrays(Source):
    """`items` holds bytes, indexed by image, channel, row and column."""

    def _own_shape(self) -> Shape:
        _, channels, height, width = self.items.shape
        return channels, height, width

    def _pixels(self, shape: Shape) -> NDArray[np.uint8]:
        def fit(item: NDArray[np.uint8]) -> NDArray[np.uint8]:
            plain = item[0] if len(item) == 1 else item.transpose(1, 2, 0)
            return decoding.fit(Image.fromarray(plain), shape)

        if shape == self._own_shape():
            return np.ascontiguousarray(self.items)
        return self._scaled(shape, fit)


class Files(Source):
    """`items` holds a header for each file."""

    @classmethod
    def of(cls, origin: Path, paths: Sequence[Path], labels: Sequence[str]) -> Self:
        """Reads all headers first, so that an oversized file is refused before the long part."""
        headers = np.fromiter(map(decoding.read_header, _slowly(paths, "checking")), object)
        source = cls(origin, headers, np.array(labels))
        if stacks := [header.path for header in headers if header.has_more_frames]:
            frames = Omission.of("all but the first frame of files", stacks, is_of_images=True)
            return replace(source, omissions=(frames,))
        return source

    def _own_shape(self) -> Shape:
        side = min(DEFAULT_SIDE, max(header.shorter_side for header in self.items))
        return max(header.channels for header in self.items), side, side

    def _pixels(self, shape: Shape) -> NDArray[np.uint8]:
        # By depth, so that some 8-bit files do not vouch for the 16-bit ones.
        levels: dict[bool, dict[Path, Levels]] = defaultdict(dict)

        def fit(header: decoding.Header) -> NDArray[np.uint8]:
            pixels, levels[header.sixteen_bit][header.path] = decoding.read(header.path, shape)
            return pixels

        pixels = self._scaled(shape, fit)
        for sixteen_bit, files in levels.items():
            brightness.check(f"{next(iter(files))} and its like", [*files.values()], sixteen_bit)
        return pixels


class TestSet(NamedTuple):
    """Only a recipe that evaluates opens it."""

    name: str
    open: Callable[[], Source]


Split = tuple[Source, TestSet | None]


def _slowly(items: Any, doing: str) -> Iterable[Any]:
    """A bar that shows only in a terminal, and only once the wait has become long."""
    bar: Iterable[Any] = tqdm(items, doing, unit="image", delay=2, leave=False, disable=None)
    return bar
