"""Transparency and colour profiles, as both examples read and write them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from examples.edges.images import load
from examples.service import images
from tests.examples.pictures import GREY_INKS, LINEAR_GREY, LINEAR_RGB, png

pytestmark = pytest.mark.needs("PIL", "fastapi")


def served(data):
    """The service's answer, had the filter changed nothing."""
    return images.encode(images.decode(data, 1000), data)


def opened(data):
    return Image.open(io.BytesIO(data))


def saved(mode, colour, format, profile):
    file = io.BytesIO()
    Image.new(mode, (8, 8), colour).save(file, format, icc_profile=profile, quality=100)
    return file.getvalue()


@pytest.fixture
def loaded(tmp_path):
    def loaded(data):
        (tmp_path / "image").write_bytes(data)
        return load(tmp_path / "image")

    return loaded


@pytest.mark.parametrize(
    ("depth", "key", "others"),
    [
        (1, [1], [[0]]),
        (2, [1], [[0], [2]]),
        (4, [5], [[0], [6]]),
        (8, [5], [[0], [6]]),
        (16, [0x1234], [[0x1235], [0x3412]]),
        (8, [1, 2, 3], [[1, 2, 4]]),
        (16, [0x1234, 0x2000, 7], [[0x1234, 0x2000, 8], [0x3400, 0, 0x0700]]),
    ],
)
@pytest.mark.parametrize("turned", [False, True])
def test_only_the_transparent_colour_is_transparent(loaded, depth, key, others, turned):
    exif = Image.Exif()
    exif[0x0112] = 6 if turned else 1
    chunks = {"tRNS": struct.pack(f">{len(key)}H", *key), "eXIf": exif.tobytes()[6:]}
    data = png([[key, *others]], depth, **chunks)
    alpha = np.asarray(opened(served(data)))[..., 3]
    assert (alpha.T if turned else alpha).tolist() == [[0] + [255] * len(others)]
    assert loaded(data)[0, 0].tolist() == [255] * 4


@pytest.mark.parametrize("pixel", [[0x4000, 0x8000], [0x4000, 0x4000, 0x4000, 0x8000]])
def test_a_deep_alpha_channel_is_kept(pixel):
    assert opened(served(png([[pixel]], 16))).getpixel((0, 0)) == (64, 64, 64, 128)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_an_rgb_profile_is_kept_by_the_service_and_applied_by_the_demo(loaded, format):
    data = saved("RGB", (128, 128, 128), format, LINEAR_RGB)
    answer = opened(served(data))
    assert answer.info["icc_profile"] == LINEAR_RGB
    np.testing.assert_allclose(answer.getpixel((0, 0)), (128, 128, 128, 255), atol=2)
    np.testing.assert_allclose(loaded(data)[0, 0], (188, 188, 188, 255), atol=2)


def test_a_pngs_own_words_for_its_colours_are_kept():
    chunks = {"gAMA": struct.pack(">I", 100_000), "cHRM": bytes(range(32)), "cICP": b"\x0c\r\0\1"}
    answer = served(png([[[1, 2, 3]]], 8, **chunks))
    assert all(name.encode() + content in answer for name, content in chunks.items())


DEEP_GREY = {"iCCP": b"grey\0\0" + zlib.compress(LINEAR_GREY), "gAMA": struct.pack(">I", 100_000)}


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(saved("L", 128, "JPEG", LINEAR_GREY), (188, 188, 188, 255), id="grey"),
        pytest.param(png([[[0x8000] * 2]], 16, **DEEP_GREY), (188, 188, 188, 128), id="deep grey"),
        pytest.param(
            saved("CMYK", (255, 0, 0, 0), "JPEG", GREY_INKS), (119, 119, 119, 255), id="inks"
        ),
        pytest.param(saved("RGB", (9, 99, 9), "PNG", LINEAR_GREY), (9, 99, 9, 255), id="misplaced"),
        pytest.param(saved("L", 128, "PNG", LINEAR_GREY[:40]), (128, 128, 128, 255), id="damaged"),
    ],
)
def test_a_profile_that_the_answer_cannot_hold_is_applied_if_it_is_sound(data, expected):
    answer = opened(served(data))
    assert not {"icc_profile", "gamma"} & answer.info.keys()
    np.testing.assert_allclose(answer.getpixel((0, 0)), expected, atol=2)
