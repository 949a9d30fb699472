"""Files that are whole or absent, whenever the process dies."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is written and on the disk."""
    partial = path.with_name(f".{path.name}.partial")  # fixed, so a killed save leaves no litter
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save hides a full disk behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or cause
        raise OSError(f"{path} could not be written, and is as it was: {reason}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    _sync(path.parent)


def write(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def _sync(folder: Path) -> None:
    """Keeps the order of files through a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
