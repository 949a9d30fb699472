"""Example gradients of a convolution's weight, in any number of dimensions."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gradstep.kernels import backends
from gradstep.kernels.element import upcast
from gradstep.privacy.per_example.gradients import (
    ExampleGradients,
    Summand,
    chunk_size,
    finite,
    norms_from_grams,
    resolve_doubts,
)


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class Patches(ExampleGradients):
    """Each position of `rows` times its patch of `images`: examples x frames x channels x ..."""

    def __init__(
        self, images: Tensor, rows: Tensor, shape: tuple[int, ...], geometry: Geometry
    ) -> None:
        self._images, self._rows, self._geometry = images, rows, geometry
        self.count, self.shape, self.device = len(images), shape, images.device
        self.footprint = images[0].numel() + rows[0].numel()
        self._frames, self._positions = images.shape[1], math.prod(rows.shape[3:])
        # With few channels, torch's grouped convolution is slower than either of these ways.
        self._correlates = (
            shape[1] < 32
            and images.dtype is not torch.float64
            and backends.numba_serves(images.device)
        )
        self._unfolds = shape[1] < 16 and not self._correlates

    def examples(self, start: int, stop: int) -> Tensor:
        images, rows = (upcast(x[start:stop]).flatten(0, 1) for x in (self._images, self._rows))
        if self._correlates:
            gradients = self._by_correlating(images, rows)
        elif self._unfolds:
            gradients = self._by_unfolding(images, rows)
        else:  # as one image, whose groups of channels are the examples
            images, rows = images.flatten(0, 1)[None], rows.flatten(0, 1)[None]
            gradients = self._weight_gradient(images, rows, (stop - start) * self._frames)
        gradients = gradients.reshape(stop - start, self._frames, *self.shape)
        return gradients[:, 0] if self._frames == 1 else gradients.sum(1)

    def working_set(self) -> int:
        patches = self._positions * math.prod(self.shape[1:]) * self._geometry.groups
        return self._frames * max(
            math.prod(self.shape), patches // 2 if self._unfolds else self.footprint // 4
        )

    def is_kept(self) -> bool:
        """A sum over few positions is made again faster than it is stored and read back."""
        return self._frames * self._positions > 32 and super().is_kept()

    def measure(self) -> tuple[Tensor, Summand]:
        pixels, positions = math.prod(self._images.shape[3:]), self._positions
        channels, taps = self.shape[1], math.prod(self.shape[2:])
        # Costs for an example, in multiplications. An element through memory is about 64 of them.
        by_shifts = pixels**2 * (channels + 64) + 16 * positions**2 * taps
        by_patches = positions * (positions + 32) * channels * taps
        gram = min(by_shifts, by_patches) + positions**2 * self.shape[0]
        # Gradients that are kept spare the sum its own product, so theirs comes free.
        per_element = 64 if self.is_kept() else 16 + positions // 2 if self._correlates else 256
        written_out = per_element * math.prod(self.shape)
        if self._frames > 1 or self._geometry.groups > 1 or gram > written_out:
            if self._correlates and self._frames == 1 and not self.is_kept():
                images, rows = (upcast(x[:, 0]) for x in (self._images, self._rows))
                squares = self._by_correlating(images, rows, only_squares=True)
                return squares.view(self.count, -1).sum(1).sqrt(), self
            return super().measure()
        patch_gram, held = self._gram_by_patches, positions * channels * taps
        if by_shifts < by_patches:
            patch_gram, held = self._gram_by_shifts, pixels**2
        size = chunk_size(held, self.device)
        parts = zip(self._images[:, 0].split(size), self._rows[:, 0].split(size), strict=True)
        norms = [norms_from_grams(patch_gram(upcast(x)), _gram(upcast(rows))) for x, rows in parts]
        return resolve_doubts(torch.cat(norms), self), self

    def add_to(self, total: Tensor, factors: Tensor, dirty: bool) -> None:
        images, rows = (finite(x, dirty).to(total.dtype) for x in (self._images, self._rows))
        rows = rows * factors.view(-1, *[1] * (rows.dim() - 1))
        total.view(self.shape).add_(self._weight_gradient(images.flatten(0, 1), rows.flatten(0, 1)))

    def _weight_gradient(self, images: Tensor, rows: Tensor, copies: int = 1) -> Tensor:
        stride, padding, dilation, groups = self._geometry
        weight = images.new_empty(1).expand(copies * self.shape[0], *self.shape[1:])
        return torch.ops.aten.convolution_backward(  # type: ignore[no-any-return]
            *(rows, images, weight, None, stride, padding, dilation),
            *(False, [0] * len(stride), copies * groups, (False, True, False)),
        )[1]

    def _padded(self, images: Tensor) -> Tensor:
        sides = [side for side in reversed(self._geometry.padding) for _ in range(2)]
        return F.pad(images, sides) if any(sides) else images

    def _patches(self, images: Tensor) -> Tensor:
        """A view: images x channels x taps... x positions..."""
        stride, _, dilation, _ = self._geometry
        images = self._padded(images)
        steps = map(math.prod, zip(images.stride()[2:] * 2, dilation + stride, strict=True))
        shape = *images.shape[:2], *self.shape[2:], *self._rows.shape[3:]
        return images.as_strided(shape, (*images.stride()[:2], *steps))

    def _by_correlating(self, images: Tensor, rows: Tensor, only_squares: bool = False) -> Tensor:
        from gradstep.privacy.per_example.convolution_kernel import correlate  # which imports Numba

        stride, _, dilation, groups = self._geometry
        images, blocks = self._padded(images).contiguous(), len(images) * groups
        steps = [math.prod(images.shape[dim + 1 :]) for dim in range(1, images.dim())]
        taps = _offsets(self.shape[1:], (1, *dilation), steps)
        positions = _offsets(rows.shape[2:], stride, steps[1:])
        rows = rows.reshape(blocks, -1, self._positions)
        return correlate(rows, images.view(blocks, -1), taps, positions, only_squares)

    def _by_unfolding(self, images: Tensor, rows: Tensor) -> Tensor:
        blocks = len(images) * self._geometry.groups, -1, self._positions
        return rows.reshape(blocks) @ self._patches(images).reshape(blocks).mT

    def _gram_by_patches(self, images: Tensor) -> Tensor:
        # With the channels last, unfolding copies long runs of memory.
        patches = self._patches(images.movedim(1, -1).contiguous().movedim(-1, 1))
        sides = images.dim() - 2
        order = 0, *range(2 + sides, 2 + 2 * sides), *range(2, 2 + sides), 1
        rows = patches.permute(order).reshape(len(images), self._positions, -1)
        return rows @ rows.mT

    def _gram_by_shifts(self, images: Tensor) -> Tensor:
        """The Gram matrix of the patches is a sum of shifted ones of the pixels."""
        stride, padding, dilation, _ = self._geometry
        # With the examples last, each shift moves long runs of memory.
        pixels = _gram(images).permute(1, 2, 0).reshape(*images.shape[2:] * 2, -1).contiguous()
        total = pixels.new_zeros(*self._rows.shape[3:] * 2, len(images))
        for offsets in product(*map(range, self.shape[2:])):
            targets, sources = [], []
            for offset, step, pad, gap, size, positions in zip(
                offsets,
                stride,
                padding,
                dilation,
                images.shape[2:],
                self._rows.shape[3:],
                strict=True,
            ):
                shift = offset * gap - pad  # position p reads the pixel p * step + shift
                first = max(0, -(shift // step))
                end = max(first, min(positions, (size - 1 - shift) // step + 1))
                targets.append(slice(first, end))
                sources.append(slice(first * step + shift, end * step + shift, step))
            total[(*targets, *targets)].add_(pixels[(*sources, *sources)])
        return total.view(self._positions, self._positions, -1).permute(2, 0, 1)


def _offsets(sizes: Sequence[int], gaps: Sequence[int], steps: Sequence[int]) -> NDArray[np.int64]:
    """Of the points of a grid, in an image whose dimensions are `steps` elements apart."""
    axes = (np.arange(n) * gap * step for n, gap, step in zip(sizes, gaps, steps, strict=True))
    return np.ravel(reduce(np.add.outer, axes))


def _gram(images: Tensor) -> Tensor:
    columns = images.flatten(2)
    return columns.mT @ columns
