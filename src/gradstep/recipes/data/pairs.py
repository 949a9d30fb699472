"""Paired images: from two folders whose file names match, or each image with its edge map."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gradstep.recipes.data import folders, idx, loading
from gradstep.recipes.data.images import Images
from gradstep.recipes.data.sources import Files


class Pairs(NamedTuple):
    a: Images
    b: Images
    origin_of_b: str


Sides = tuple[Path, Path]  # the folders of A and of B


def load_pairs(path: Path | None, path_b: Path | None, size: int | None) -> tuple[Pairs, Pairs]:
    """Pairs to train on, and held-out ones. `path` may also hold the two folders, as A and B."""
    if path and path_b:
        return _from_folders(*_split(path, path_b), size)
    if path and path.is_dir() and not idx.holds_images(path):
        if sides := _sides(path):
            return _from_folders(*_split(*sides), size)
        training_set, test_set = folders.splits(path)
        if sides := _sides(training_set):
            if test_set and not _sides(test_set):
                raise ValueError(
                    f"{test_set} must hold the folders A and B, as {training_set} does"
                )
            return _from_folders(sides, _sides(test_set) if test_set else None, size)
    train, held_out = (
        Pairs(images, replace(images, pixels=edge_maps(images.pixels)), "their edge maps")
        for images in loading.load_with_held_out(path, size, all_classes=True)
    )
    return train, held_out


def edge_maps(pixels: Tensor) -> Tensor:
    """The length of each channel's Sobel gradient, where a step from black to white is white."""
    edges = torch.empty_like(pixels)
    at_once = max(1, 2**20 // pixels[0].numel())
    for part, target in zip(pixels.split(at_once), edges.split(at_once), strict=True):
        x = F.pad(part.float(), (1, 1, 1, 1), mode="replicate")
        down, across = _sobel(x), _sobel(x.mT).mT
        target.copy_((torch.hypot(down, across) / 4).round().clamp(max=255))
    return edges


def _sobel(x: Tensor) -> Tensor:
    slope = x[..., 2:, :] - x[..., :-2, :]
    return slope[..., :-2] + 2 * slope[..., 1:-1] + slope[..., 2:]


def _sides(folder: Path) -> Sides | None:
    if (inside := folders.subfolders(folder)).keys() != {"a", "b"}:
        return None
    folders.refuse_loose(folder, "the folders A and B")
    return inside["a"], inside["b"]


def _split(folder_a: Path, folder_b: Path) -> tuple[Sides, Sides | None]:
    (train_a, test_a), (train_b, test_b) = folders.splits(folder_a), folders.splits(folder_b)
    if (test_a is None) != (test_b is None):
        raise ValueError(f"the test set {test_a or test_b} has no partner on the other side")
    return (train_a, train_b), (test_a, test_b) if test_a and test_b else None


def _from_folders(train: Sides, test: Sides | None, size: int | None) -> tuple[Pairs, Pairs]:
    a, b = _match(*train)
    beside = _match(*test) if test else (None, None)
    # The fifth that is held out depends on the count alone, so it is the same on both sides.
    sources = *loading.hold_out(a, beside[0]), *loading.hold_out(b, beside[1])
    # The codes are compared, so both sides get one shape.
    channels, height, width = map(max, a.shape(size), b.shape(size))
    classes = np.union1d(sources[0].labels, sources[1].labels)
    images = [source.read((channels, height, width), classes) for source in sources]
    origin = f"the images in {train[1]}"
    return Pairs(images[0], images[2], origin), Pairs(images[1], images[3], origin)


def _match(folder_a: Path, folder_b: Path) -> tuple[Files, Files]:
    a, b = _by_name(folder_a), _by_name(folder_b)
    for own, other, elsewhere in (a, b, folder_b), (b, a, folder_a):
        if alone := [path for name, path in own.items() if name not in other]:
            more = f", and {len(alone) - 1:,} more have none" if len(alone) > 1 else ""
            raise ValueError(f"{alone[0]} has no image of the same name in {elsewhere}{more}")
    return folders.files(folder_a, list(a.values())), folders.files(folder_b, [b[n] for n in a])


def _by_name(folder: Path) -> dict[str, Path]:
    """Endings do not count, since a photo is often a JPEG and its partner a PNG."""
    found: dict[str, Path] = {}
    for path in folders.list_images(folder):
        name = folders.as_text(path.relative_to(folder).with_suffix("").as_posix())
        if found.setdefault(name, path) != path:
            raise ValueError(f"{found[name]} and {path} have one name, so their pair is ambiguous")
    return found
