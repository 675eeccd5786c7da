"""Decoding and encoding. Both take long, so call them in a thread."""

import io

import numpy as np
from fastapi import HTTPException
from PIL import Image, ImageOps, UnidentifiedImageError

from . import colours

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def decode(data: bytes, max_pixels: int) -> np.ndarray:
    """An RGBA array of shape (height, width, 4), or an HTTPException that says what is wrong."""
    too_large = HTTPException(413, f"the image has more than {max_pixels:,} pixels")
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as opened:
            # Only the header has been read so far: a small file can unpack to gigabytes.
            if opened.width * opened.height <= max_pixels:
                image = ImageOps.exif_transpose(opened)
                alpha, profile = colours.keyed_alpha(image, data), image.info.get("icc_profile")
                if image.mode.startswith("I;16"):  # `convert` would clip these, not scale them
                    image = Image.fromarray((np.asarray(image) >> 8).astype("u1"))
                # `encode` passes an RGB profile on. Our PNG can't hold a grey or CMYK one.
                applied = None if colours.space_of(profile) == "RGB" else profile
                return np.asarray(colours.to_rgba(image, alpha, applied))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise HTTPException(415, f"the body is not an image in {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise HTTPException(400, f"the image is damaged: {error}") from None
    raise too_large


def encode(pixels: np.ndarray, original: bytes | None = None) -> bytes:
    """A PNG, in the colour space of the file that the pixels were decoded from."""
    file, tags = io.BytesIO(), {}
    if original is not None:
        with Image.open(io.BytesIO(original), formats=FORMATS) as header:
            tags = colours.png_tags(header, original)
    Image.fromarray(pixels).save(file, "PNG", compress_level=1, **tags)
    return file.getvalue()
