"""One image file, read by Pillow and scaled at once. A broken one raises a `ValueError`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from gradstep.recipes.data.brightness import Levels
from gradstep.recipes.data.limits import MAX_PIXELS
from gradstep.recipes.layers import Shape

# Not all that Pillow has: for EPS, say, it would start another program.
_FORMATS = "PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA", "PCX"
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
SUFFIXES |= {".heic", ".heif"}  # a phone's photos, which are surely meant, so they are an error


class Header(NamedTuple):
    path: Path
    channels: int
    shorter_side: int
    sixteen_bit: bool
    has_more_frames: bool


def read_header(path: Path) -> Header:
    with _opened(path) as image:
        grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
        # A camera's JPEG may carry a preview, which is no further image.
        more = image.format != "MPO" and getattr(image, "is_animated", False)
        return Header(path, 1 if grey else 3, min(image.size), image.mode.startswith("I"), more)


def read(path: Path, shape: Shape) -> tuple[NDArray[np.uint8], Levels]:
    """The picture as a viewer shows it: upright, and on white where it is transparent."""
    with _opened(path) as image:
        image.draft(None, (4 * max(shape[1:]),) * 2)  # JPEG can skip the detail that would be lost
        ImageOps.exif_transpose(image, in_place=True)
        shown = _opaque(_eight_bit(image)).convert("L" if shape[0] == 1 else "RGB")
        ranges = np.reshape(shown.getextrema(), (-1, 1, 2))
        return fit(shown, shape), Levels.of(ranges)


def fit(image: Image.Image, shape: Shape) -> NDArray[np.uint8]:
    """Scales an image until it just covers `shape`, and keeps its middle."""
    channels, height, width = shape
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if not path.is_file():
        raise ValueError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            path.open("rb") as file,  # given a path, Pillow maps a rotated TIFF and garbles it
            Image.open(file, formats=formats) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        limit = f"{MAX_PIXELS // 10**6} megapixels"
        raise ValueError(f"{path} is too large: the limit for an image is {limit}") from None
    except UnidentifiedImageError:
        raise ValueError(f"{path} is broken, or is none of {', '.join(formats)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"{path} cannot be read as an image: {error}") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey images, where they should be scaled."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values do not lie between 0 and {white}")
    if isinstance(clear := image.info.get("transparency"), int):
        values = np.where(values == clear, white, values)
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
