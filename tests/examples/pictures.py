"""Image files and colour profiles that Pillow can't write."""

import struct
import zlib

import numpy as np


def png(samples, depth, **chunks):
    """Of shape (height, width, channels). Keywords are more chunks."""
    samples = np.asarray(samples, ">u2")
    height, width, channels = samples.shape
    bits = np.unpackbits(samples.reshape(height, -1, 1).view("u1"), axis=2)[..., -depth:]
    rows = np.pad(np.packbits(bits.reshape(height, -1), axis=1), ((0, 0), (1, 0)))
    header = struct.pack(">2I5B", width, height, depth, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    file = b"\x89PNG\r\n\x1a\n"
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows.tobytes()), "IEND": b""}
    for name, content in chunks.items():
        body = name.encode() + content
        file += struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))
    return file


def _xyz(*values):
    return b"XYZ " + struct.pack(">4x3i", *(round(value * 65536) for value in values))


def _profile(kind, space, connection, **tags):
    white = _xyz(0.9642, 1, 0.8249)
    tags["wtpt"] = white
    table, contents, start = b"", b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4s2I", name.encode(), start + len(contents), len(content))
        contents += content
    fields = (start + len(contents), 0x02100000, kind, space, connection, b"acsp", white[8:])
    return struct.pack(">I4xI4s4s4s12x4s28x12s48xI", *fields, len(tags)) + table + contents


_LINEAR = b"curv" + bytes(8)
_RAMP = bytes(range(256))
# In these two, 128 is half the light, which sRGB writes as 188.
LINEAR_GREY = _profile(b"mntr", b"GRAY", b"XYZ ", kTRC=_LINEAR)
LINEAR_RGB = _profile(
    *(b"mntr", b"RGB ", b"XYZ "),
    **dict.fromkeys(("rTRC", "gTRC", "bTRC"), _LINEAR),
    rXYZ=_xyz(0.4361, 0.2225, 0.0139),
    gXYZ=_xyz(0.3851, 0.7169, 0.0971),
    bXYZ=_xyz(0.1430, 0.0606, 0.7139),
)
# Short of all four, any ink prints a grey of lightness 50, which sRGB writes as 119.
GREY_INKS = _profile(
    *(b"prtr", b"CMYK", b"Lab "),
    A2B0=struct.pack(">4s4x3Bx9i", b"mft1", 4, 3, 2, *np.eye(3, dtype=int).ravel() << 16)
    + _RAMP * 4
    + bytes([255, 128, 128] + [128] * 3 * 14 + [0, 128, 128])
    + _RAMP * 3,
)
