"""Paired images: from two folders whose file names match, or each image with its edge map."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gradstep.recipes.data import classes, folders, idx, loading
from gradstep.recipes.data.folders import Folder
from gradstep.recipes.data.images import Images, Omission
from gradstep.recipes.data.sources import Files, Source


class Pairs(NamedTuple):
    a: Images
    b: Images
    origin_of_b: str


Sides = tuple[Folder, Folder]  # A and B


class _Folders(NamedTuple):
    train: Sides
    test: Sides | None
    omissions: tuple[Omission, ...]


def load_pairs(
    path: Path | None, path_b: Path | None, size: int | None, conditional: bool = False
) -> tuple[Pairs, Pairs]:
    """Pairs to train on, and held-out ones. `path` may also hold the two folders, as A and B."""
    if path and path_b:
        a, b = folders.scan(path), folders.scan(path_b)
        return _read(_split(a, b, folders.unread(a) + folders.unread(b)), size, conditional)
    if path and path.is_dir() and not idx.holds_images(path) and (found := _find(path)):
        return _read(found, size, conditional)
    sets = loading.load_with_held_out(path, size, all_classes=True, conditional=conditional)
    train, held_out = (
        Pairs(images, replace(images, pixels=edge_maps(images.pixels)), "their edge maps")
        for images in sets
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


def _find(path: Path) -> _Folders | None:
    """A and B may hold the training and test sets, or lie inside them."""
    whole = folders.scan(path)
    if sides := _sides(whole.unwrapped()):
        return _split(*sides, folders.unread(whole))
    train, test, omissions = folders.sets(whole)
    if not (sides := _sides(train)):
        return None
    if test and not _sides(test):
        raise ValueError(f"{test.path} must hold the folders A and B, as {train.path} does")
    return _Folders(sides, _sides(test) if test else None, folders.unread(whole) + omissions)


def _sides(folder: Folder) -> Sides | None:
    inside = sorted(folder.subfolders, key=str.lower)
    if [name.lower() for name in inside] != ["a", "b"]:
        return None
    folders.refuse_loose(folder, "the folders A and B")
    return folder.subfolders[inside[0]], folder.subfolders[inside[1]]


def _split(folder_a: Folder, folder_b: Folder, omissions: tuple[Omission, ...]) -> _Folders:
    a, b = folders.sets(folder_a), folders.sets(folder_b)
    test = (a.test, b.test) if a.test and b.test else None
    if not test and (alone := a.test or b.test):
        raise ValueError(f"the test set {alone.path} has no partner on the other side")
    return _Folders((a.train, b.train), test, omissions + a.omissions + b.omissions)


def _read(found: _Folders, size: int | None, conditional: bool) -> tuple[Pairs, Pairs]:
    a, b = _match(*found.train, found.omissions)
    beside: list[Source | None] = [None, None]
    if found.test:
        beside = [classes.match_test_set(side, a, conditional) for side in _match(*found.test)]
    # The fifth that is held out depends on the count alone, so it is the same on both sides.
    sources = *loading.hold_out(a, beside[0]), *loading.hold_out(b, beside[1])
    # The codes are compared, so both sides get one shape.
    channels, height, width = map(max, a.shape(size), b.shape(size))
    names = np.union1d(sources[0].labels, sources[1].labels)
    images = [source.read((channels, height, width), names) for source in sources]
    origin = f"the images in {b.origin}"
    return Pairs(images[0], images[2], origin), Pairs(images[1], images[3], origin)


def _match(
    folder_a: Folder, folder_b: Folder, omissions: tuple[Omission, ...] = ()
) -> tuple[Files, Files]:
    a, b = _by_name(folder_a), _by_name(folder_b)
    for own, other, elsewhere in (a, b, folder_b.path), (b, a, folder_a.path):
        if alone := [path for name, path in own.items() if name not in other]:
            more = f", and {len(alone) - 1:,} more have none" if len(alone) > 1 else ""
            raise ValueError(f"{alone[0]} has no image of the same name in {elsewhere}{more}")
    partners = folders.files(folder_b, [b[name] for name in a])
    return folders.files(folder_a, list(a.values()), omissions), partners


def _by_name(folder: Folder) -> dict[str, Path]:
    """Endings do not count, since a photo is often a JPEG and its partner a PNG."""
    found: dict[str, Path] = {}
    for path in folder.images():
        name = folders.as_text(path.relative_to(folder.path).with_suffix("").as_posix())
        if found.setdefault(name, path) != path:
            raise ValueError(f"{found[name]} and {path} have one name, so their pair is ambiguous")
    return found
