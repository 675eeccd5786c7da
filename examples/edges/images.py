"""Reads photos as a viewer would show them, and writes the result."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from examples.service import colours


class ImageError(Exception):
    """A file can't be read or written. The message names it."""


def sample_photo() -> Path:
    import matplotlib  # slow, and only needed here

    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def load(path: Path) -> np.ndarray:
    """Upright, opaque RGBA pixels in sRGB. Of an animation, the first frame."""
    try:
        data = Path(path).read_bytes()
        with Image.open(io.BytesIO(data)) as file:
            image = ImageOps.exif_transpose(file)
            alpha, profile = colours.keyed_alpha(image, data), image.info.get("icc_profile")
            image = colours.to_rgba(_to_eight_bits(image), alpha, profile)
    except UnidentifiedImageError:
        raise ImageError(f"{path} is not an image; try a PNG or a JPEG") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ImageError(f"can't read {path}: {_reason(error)}") from error
    # The colour under a transparent pixel is arbitrary, and would show up as edges.
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))


def save(path: Path, photos: Sequence[np.ndarray], edges: Sequence[np.ndarray]) -> None:
    """One row for each photo, with its edges on its right."""
    width = 2 * max(photo.shape[1] for photo in photos)
    sheet = Image.new("RGB", (width, sum(len(photo) for photo in photos)))
    top = 0
    for photo, found in zip(photos, edges, strict=True):
        sheet.paste(Image.fromarray(photo), (0, top))
        sheet.paste(Image.fromarray(found.astype(np.uint8)), (photo.shape[1], top))
        top += len(photo)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(path, None if path.suffix else "PNG")
    except (OSError, ValueError, KeyError) as error:
        raise ImageError(f"can't write {path}: {_reason(error)}") from error


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep grey values at 255, which turns most of a picture white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    # Such files seldom use their whole range: a 12-bit sensor's would come out nearly black.
    low, high = min(values.min(), 0), values.max()
    return Image.fromarray(np.rint((values - low) * 255 / (high - low or 1)).astype(np.uint8))


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
