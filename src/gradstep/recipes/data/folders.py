"""Folders of image files, with or without a subfolder for each class."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from gradstep.recipes import filenames
from gradstep.recipes.data import splits
from gradstep.recipes.data.decoding import SUFFIXES
from gradstep.recipes.data.images import Omission
from gradstep.recipes.data.sources import Files, Split, TestSet

_CLUTTER = ".", "__MACOSX", "@eaDir"  # how hidden names start


@dataclass(frozen=True)
class Folder:
    """What lies in a folder, in an order that is the same on every file system."""

    path: Path
    entries: list["Path | Folder"]  # the images, and the subfolders that hold any
    unread: list[Path]  # all other files, at any depth

    @property
    def loose(self) -> list[Path]:
        return [entry for entry in self.entries if isinstance(entry, Path)]

    @property
    def subfolders(self) -> dict[str, "Folder"]:
        return {entry.path.name: entry for entry in self.entries if isinstance(entry, Folder)}

    def images(self) -> Iterator[Path]:
        for entry in self.entries:
            yield from entry.images() if isinstance(entry, Folder) else [entry]

    def unwrapped(self) -> "Folder":
        """Unpacking an archive often leaves a folder whose only content is a folder of folders."""
        match self.entries:
            case [Folder(loose=[]) as only]:
                return only.unwrapped()
        return self


class Sets(NamedTuple):
    train: Folder
    test: Folder | None
    omissions: tuple[Omission, ...]


def find(folder: Folder) -> Split:
    train, test, omissions = sets(folder)
    source = files(train, list(train.images()), unread(folder) + omissions)
    if test is None:
        return source, None
    return source, TestSet(str(test.path), lambda: files(test, list(test.images())))


def scan(path: Path) -> Folder:
    if not path.is_dir():
        raise ValueError(f"{path} is not a folder")
    folder = _scan(path, above=set())
    if not folder.entries:
        only = f", only files such as {folder.unread[0]}" if folder.unread else ""
        raise ValueError(
            f"{path} holds no IDX file named like train-images-idx3-ubyte[.gz], and no image "
            f"such as a .png or .jpg{only} (for an .npz, name the file itself)"
        )
    return folder


def sets(whole: Folder) -> Sets:
    """The training set and the test set. A layout that could be read in two ways is refused."""
    folder = whole.unwrapped()
    found = _named_sets(folder)
    if found:
        refuse_loose(folder, "its training set")
        if others := [name for name in folder.subfolders if name not in found]:
            raise ValueError(
                f"{folder.path / others[0]} lies beside the set {found[0]}, so it is neither a set "
                f"nor a class: move it away, or pass {folder.path / found[0]} alone. If "
                f"{found[0]} is a class, rename it"
            )
        if splits.is_held_out(found[0]) and len(found) > 1:
            raise ValueError(
                f"{folder.path} holds the sets {', '.join(found)}, but none to train on"
            )
    else:
        _refuse_unmatched_sets(folder)
    train, *held_out = [folder.subfolders[name] for name in found] or [folder]
    omissions = tuple(Omission(f"the further test set {each.path}") for each in held_out[1:])
    train, test = train.unwrapped(), held_out[0].unwrapped() if held_out else None
    _refuse_inner_sets(train)
    return Sets(train, test, omissions)


def unread(folder: Folder) -> tuple[Omission, ...]:
    by_ending = defaultdict(list)
    for path in folder.unread:
        by_ending[path.suffix.lower()].append(path)
    return tuple(
        Omission.of(f"files that end in {ending}" if ending else "files without an ending", paths)
        for ending, paths in sorted(by_ending.items())
    )


def refuse_loose(folder: Folder, beside: str) -> None:
    if folder.loose:
        raise ValueError(
            f"{folder.loose[0]} lies loose beside {beside}, and would be left out: move it into a "
            "subfolder, or away"
        )


def files(folder: Folder, paths: list[Path], omissions: tuple[Omission, ...] = ()) -> Files:
    """An image's class is its topmost subfolder. Those that lie loose form the class "."."""
    depth = len(folder.path.parts)
    labels = [as_text(path.parts[depth]) if len(path.parts) > depth + 1 else "." for path in paths]
    source = Files.of(folder.path, paths, labels)
    return replace(source, omissions=omissions + source.omissions)


def as_text(name: str) -> str:
    """macOS stores an accent apart from its letter, and a name need not be valid UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _named_sets(folder: Folder) -> list[str]:
    """The subfolders that are sets, the training set first."""
    inside = folder.subfolders
    for name in inside:
        if partners := splits.held_out_partners(name, inside):
            return [name, *partners]
    for name in filter(splits.is_train, inside):
        # Beside other classes, a train is a vehicle, unless it has classes of its own.
        if len(inside) == 1 or (len(inside[name].subfolders) > 1 and not inside[name].loose):
            return [name]
    held_out = [name for name in inside if splits.is_held_out(name)]
    return held_out if len(held_out) == len(inside) > 1 else []


def _refuse_unmatched_sets(folder: Folder) -> None:
    """Such as trainval and test, which give themselves away by holding the same classes."""
    for name in filter(splits.mentions_a_set, inside := folder.subfolders):
        own = inside[name].subfolders.keys()
        for other in inside:
            if other != name and len(own & inside[other].subfolders.keys()) > 1:
                raise ValueError(
                    f"{folder.path / name} and {other} hold the same subfolders, so they look like "
                    "sets and not classes: name them train and test, or pass one of them alone"
                )


def _refuse_inner_sets(folder: Folder) -> None:
    for inner in folder.subfolders.values():
        if len(found := _named_sets(inner)) > 1:
            raise ValueError(
                f"{inner.path} holds the sets {', '.join(found)}, which would be mixed in one "
                "class: pass that folder itself, or put the classes inside the sets"
            )
        _refuse_inner_sets(inner)


def _scan(path: Path, above: set[Path]) -> Folder:
    folder = Folder(path, [], [])
    if (real := path.resolve()) in above:  # a link that leads back up
        return folder
    # A run's files are no data, or --out inside --data would change the data under the run.
    is_run = (path / filenames.CHECKPOINT).exists()
    for each in sorted(path.iterdir(), key=lambda each: as_text(each.name)):
        if each.name.startswith(_CLUTTER) or (is_run and filenames.is_output(each.name)):
            continue
        if each.is_dir():
            inner = _scan(each, above | {real})
            folder.unread.extend(inner.unread)
            if inner.entries:
                folder.entries.append(inner)
        elif each.is_symlink() and not each.exists():  # it may have stood for a whole class
            raise ValueError(f"{each} is a link to {each.readlink()}, which does not exist")
        elif each.suffix.lower() in SUFFIXES:
            folder.entries.append(each)
        else:
            folder.unread.append(each)
    return folder
