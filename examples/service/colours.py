"""What Pillow's `convert` loses: colour profiles, and the transparency of some PNGs."""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

_SPACES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_COLOUR_CHUNKS = (b"cHRM", b"cICP", b"gAMA", b"sRGB")


def space_of(profile: bytes | None) -> str | None:
    """The mode of the images that an ICC profile describes."""
    return _SPACES.get(profile[16:20]) if profile else None


def keyed_alpha(upright: Image.Image, data: bytes) -> Image.Image | None:
    """The alpha of a PNG that names one colour as transparent, if Pillow would get it wrong.

    The colour is given at the file's own depth, and Pillow compares it with 8-bit pixels.
    """
    key, header = upright.info.get("transparency"), dict(_chunks(data)).get(b"IHDR")
    if key is None or header is None or upright.mode in ("1", "P") or (depth := header[8]) == 8:
        return None
    values = np.asarray(upright, "u2")
    if depth < 8:
        values = values >> (8 - depth)
    elif upright.mode == "RGB":
        # Pillow keeps each sample's high byte. Read in the wrong byte order, that is the low one.
        with Image.open(io.BytesIO(data)) as low:
            low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
            values = values << 8 | np.asarray(ImageOps.exif_transpose(low))
    return Image.fromarray(np.atleast_3d(values != key).any(axis=2)).convert("L")


def to_rgba(image: Image.Image, alpha: Image.Image | None, profile: bytes | None) -> Image.Image:
    """Goes from `profile` to sRGB. As viewers do, it ignores one that is damaged or misplaced."""
    rgba, space = image.convert("RGBA"), space_of(profile)
    alpha = alpha or rgba.getchannel("A")
    if _describes(space, image, rgba):
        source = image if space == "CMYK" else rgba.convert(space)
        with contextlib.suppress(ImageCms.PyCMSError):
            ends = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            rgba = ImageCms.profileToProfile(source, *ends, outputMode="RGB")
    rgba.putalpha(alpha)
    return rgba


def png_tags(header: Image.Image, data: bytes) -> dict[str, Any]:
    """Options of `save` that give an RGBA PNG the colour space of this file."""
    profile, chunks = header.info.get("icc_profile"), PngImagePlugin.PngInfo()
    if profile and (space_of(profile) != "RGB" or header.mode == "CMYK"):
        return {}  # the pixels are in sRGB by now
    for name, content in _chunks(data):
        if name in _COLOUR_CHUNKS:
            chunks.add(name, content)
    return {"icc_profile": profile, "pnginfo": chunks}


def _describes(space: str | None, image: Image.Image, rgba: Image.Image) -> bool:
    if space == "L":  # by its pixels, as deep grey with alpha is opened as RGBA
        red, green, blue, _ = rgba.split()
        return red.tobytes() == green.tobytes() == blue.tobytes()
    return space == ("CMYK" if image.mode == "CMYK" else "RGB")


def _chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Those ahead of the pixels, if it is a PNG. Pillow does not keep them all."""
    at = 8 if data.startswith(b"\x89PNG") else len(data)
    while at + 8 <= len(data):
        size, name = struct.unpack_from(">I4s", data, at)
        if name == b"IDAT":
            return
        yield name, data[at + 8 : at + 8 + size]
        at += size + 12
