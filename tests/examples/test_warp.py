"""Resizing and warping through a sampler, against Pillow."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from examples import warp
from examples.edges import images
from tests.conformance.imaging import with_images

# In levels of 255, on noise. A GPU's weights have 8 bits, which costs up to a level along each
# axis. The device and Pillow also each round to a level, in a resize after each axis.
TOLERANCE = 4
on_trio = pytest.mark.parametrize("anyio_backend", ["trio"])


def noise(width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 4), "u1")
    pixels[..., 3] = 255
    return pixels


async def uploaded(gpu, pixels):
    image = await gpu.image(pixels.shape[:2], "rgba8unorm")
    await image.write(pixels)
    return image


def assert_close(found, expected):
    errors = found[..., :3].astype(int) - np.asarray(expected)[..., :3]
    assert_allclose(errors, 0, atol=TOLERANCE)
    assert errors.size < 1000 or np.abs(errors).mean() < 1


def warped_by_pillow(pixels, matrix):
    # Pillow cuts the outline sharply. A white frame makes it blend as the border does.
    framed = np.pad(pixels[..., :3], ((2, 2), (2, 2), (0, 0)), constant_values=255)
    shifted = np.array([[1, 0, 2], [0, 1, 2], [0, 0, 1]]) @ matrix
    return Image.fromarray(framed).transform(
        pixels.shape[1::-1],
        Image.Transform.PERSPECTIVE,
        (shifted / shifted[2, 2]).ravel()[:8].tolist(),
        Image.Resampling.BILINEAR,
        fillcolor="white",
    )


@with_images
@on_trio
@pytest.mark.anyio
async def test_a_resize_is_pillows(gpu):
    pixels = noise(203, 131)
    source = await uploaded(gpu, pixels)
    for size in [(203, 131), (450, 300), (150, 97), (29, 18), (300, 11), (1, 1)]:
        found = await (await warp.resize(gpu, source, *size)).read()
        assert_close(found, Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))


@with_images
@on_trio
@pytest.mark.anyio
async def test_stripes_too_fine_to_show_turn_grey(gpu):
    pixels = np.full((210, 210, 4), 255, "u1")
    pixels[::2, :, 0] = pixels[:, ::2, 1] = 0
    source = await uploaded(gpu, pixels)
    for side in (70, 47, 30):  # one sample for each pixel would give black and white
        found = await (await warp.resize(gpu, source, side, side)).read()
        assert_allclose(found[1:-1, 1:-1, :2], 127.5, atol=15 + TOLERANCE)


@with_images
@on_trio
@pytest.mark.anyio
async def test_a_warp_is_pillows(gpu):
    pixels, matrix = noise(203, 131), warp.turned(203, 131)
    found = await (await warp.warp(gpu, await uploaded(gpu, pixels), matrix)).read()
    assert_close(found, warped_by_pillow(pixels, matrix))
    assert (found[0, -1] == 255).all()


@with_images
@pytest.mark.needs("matplotlib")
def test_the_sample_photo_is_written_resized_beside_its_warp(selector, tmp_path):
    output = tmp_path / "out.png"
    assert warp.main(["--device", selector, "--width", "128", "--output", str(output)]) == 0
    with Image.open(output) as file:
        left, right = np.hsplit(np.asarray(file), 2)
    photo = Image.fromarray(images.load(images.sample_photo()))
    assert_close(left, photo.resize((128, 150), Image.Resampling.BILINEAR))
    assert_close(right, warped_by_pillow(left, warp.turned(128, 150)))


@with_images
def test_a_grey_photo_taken_sideways_comes_out_upright(selector, tmp_path):
    photo, output, exif = tmp_path / "photo.jpg", tmp_path / "out.png", Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (60, 20), 90).save(photo, exif=exif)
    assert warp.main([str(photo), "--device", selector, "--width=10", f"--output={output}"]) == 0
    with Image.open(output) as file:
        assert_close(np.asarray(file)[:, :10], np.full((30, 10, 3), 90))


@pytest.mark.backends("vulkan")
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["missing.png"], "can't read"),
        (["photo.png", "--width=0"], "positive"),
        (["photo.png", "--width=1000000"], "at most"),
        (["photo.png", "--output=photo.png"], "is the input"),
        (["photo.png", "--output=no/out.png"], "can't write"),
        (["photo.png", "--device=vulkan:99"], "no device matches"),
    ],
)
def test_a_bad_option_is_explained(arguments, reason, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (4, 4)).save("photo.png")
    with pytest.raises(SystemExit):
        warp.main(["--device=vulkan", *arguments])
    assert reason in capfd.readouterr().err
