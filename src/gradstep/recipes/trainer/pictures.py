"""Grids of images, and the plots, each as the bytes of a PNG."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

Row = tuple[str, Tensor]  # a caption, and images in [0, 1]

COLUMNS = 16
GAP = 6
_TILE = 32  # small images are enlarged by a whole factor, up to this size
_BACKGROUND = (48, 56, 72)  # not grey, so that it cannot be taken for part of an image
_FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")  # it has accents
_LONGEST_CAPTION = 24
_MOST_POINTS = 500


def grid(rows: Sequence[Row]) -> bytes:
    """A row that is longer than `COLUMNS` goes on below."""
    lines = [
        (_shorten(caption) if index == 0 else "", part)
        for caption, images in rows
        for index, part in enumerate(images.split(COLUMNS))
    ]
    height, width = lines[0][1].shape[2:]
    zoom = max(1, _TILE // max(height, width))
    tile = (width * zoom, height * zoom)
    across, down = tile[0] + GAP, tile[1] + GAP
    font = ImageFont.truetype(_FONT, 11)
    longest = math.ceil(max(font.getlength(caption) for caption, _ in lines))
    margin = longest + 2 * GAP if longest else GAP
    columns = max(len(images) for _, images in lines)

    sheet = Image.new("RGB", (margin + columns * across, GAP + len(lines) * down), _BACKGROUND)
    pen = ImageDraw.Draw(sheet)
    for line, (caption, images) in enumerate(lines):
        top = GAP + line * down
        pen.text((GAP, top + tile[1] // 2), caption, fill="white", font=font, anchor="lm")
        # A run that diverged still gets its picture.
        pixels = (images.float().nan_to_num().clamp(0, 1) * 255).round().to("cpu", torch.uint8)
        for column, image in enumerate(pixels):
            picture = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
            picture = picture.resize(tile, Image.Resampling.NEAREST)
            sheet.paste(picture, (margin + column * across, top))
    sheet.save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def losses(curves: Mapping[str, Sequence[float]]) -> bytes:
    """Plots each against the step. A long run is drawn as the means of stretches of steps."""
    figure, axes = _plot()
    for name, values in curves.items():
        length = math.ceil(len(values) / _MOST_POINTS)
        stretches = np.split(np.arange(len(values)), range(length, len(values), length))
        series = np.asarray(values)
        steps, means = [s.mean() + 1 for s in stretches], [series[s].mean() for s in stretches]
        marker = "o" if len(values) < 30 else None  # a line through one point is invisible
        axes.plot(steps, means, label=name, linewidth=0.8, marker=marker, markersize=3)
    if curves:
        axes.legend(loc="upper right")
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _png(figure)


def accuracy(curve: Mapping[float, float], delta: float) -> bytes:
    """Plots the held-out accuracy that was reached at each epsilon."""
    figure, axes = _plot()
    axes.plot(list(curve), list(curve.values()), marker="o", markersize=3, clip_on=False)
    axes.set(xlabel=f"epsilon, at delta {delta}", ylabel="held-out accuracy", ylim=(0, 1))
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _png(figure)


def _shorten(caption: str) -> str:
    line = " ".join(caption.split())
    return line if len(line) <= _LONGEST_CAPTION else f"{line[: _LONGEST_CAPTION - 1]}…"


def _plot() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7, 3.5), layout="constrained")  # no pyplot, so no display is needed
    axes = figure.subplots()
    axes.grid(alpha=0.3)
    return figure, axes


def _png(figure: Figure) -> bytes:
    figure.savefig(png := io.BytesIO(), format="png")
    return png.getvalue()
