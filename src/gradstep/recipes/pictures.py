"""The grid of samples, and the plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image, ImageDraw
from torch import Tensor

MARGIN = 28  # pixels at the left, for the names of the classes
GAP = 6
_TILE = 32  # small images are enlarged by a whole factor, up to this size
_BACKGROUND = (48, 56, 72)  # not grey, so that it cannot be taken for part of an image


def save_grid(samples: Tensor, names: Sequence[str], path: Path) -> None:
    """Draws a row for each class. `samples` is classes x samples x channels x height x width."""
    rows, columns, _, height, width = samples.shape
    zoom = max(1, _TILE // max(height, width))
    tile = (width * zoom, height * zoom)
    across, down = tile[0] + GAP, tile[1] + GAP
    # A run that diverged still gets its picture.
    pixels = (samples.nan_to_num().clamp(0, 1) * 255).round().to("cpu", torch.uint8)

    grid = Image.new("RGB", (MARGIN + columns * across, GAP + rows * down), _BACKGROUND)
    pen = ImageDraw.Draw(grid)
    for row, (name, images) in enumerate(zip(names, pixels, strict=True)):
        top = GAP + row * down
        pen.text((6, top + tile[1] // 2 - 6), name, fill="white")
        for column, image in enumerate(images):
            picture = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
            picture = picture.resize(tile, Image.Resampling.NEAREST)
            grid.paste(picture, (MARGIN + column * across, top))
    grid.save(path, optimize=True)


def save_losses(history: Sequence[Mapping[str, float]], path: Path) -> None:
    """Plots each loss against the step."""
    figure, axes = _plot()
    steps = range(1, len(history) + 1)
    marker = "o" if len(history) < 30 else None  # a line through one point is invisible
    if history:
        for name in history[0]:
            values = [losses[name] for losses in history]
            axes.plot(steps, values, label=name, linewidth=0.8, marker=marker, markersize=3)
        axes.legend(loc="upper right")
    axes.set(xlabel="step", ylabel="loss")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.savefig(path)


def save_accuracy(curve: Mapping[float, float], delta: float, path: Path) -> None:
    """Plots the held-out accuracy that was reached at each epsilon."""
    figure, axes = _plot()
    axes.plot(list(curve), list(curve.values()), marker="o", markersize=3, clip_on=False)
    axes.set(xlabel=f"epsilon, at delta {delta}", ylabel="held-out accuracy", ylim=(0, 1))
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.savefig(path)


def _plot() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7, 3.5), layout="constrained")  # no pyplot, so no display is needed
    axes = figure.subplots()
    axes.grid(alpha=0.3)
    return figure, axes
