"""The demo, on the sample photo and on the files that people really have."""

import anyio
import numpy as np
import pytest
from PIL import Image

import aiogpu
from examples.edges import images, reference
from examples.edges.__main__ import main
from examples.edges.detector import Detector

pytestmark = pytest.mark.needs("matplotlib")
RAMP = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


def noise(height, width):
    # Faint, or nearly every edge would reach the cap of 255 and hide a wrong sum.
    return np.random.default_rng(height).integers(100, 160, (height, width, 4), dtype=np.uint8)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("examples.edges.__main__.MAX_FRAMES", 6)


def test_the_reference_finds_a_step_and_nothing_else():
    step = np.zeros((3, 8, 4), np.uint8)
    step[:, 4:] = 40
    assert reference.edges(step).tolist() == [[0, 0, 40, 120, 120, 40, 0, 0]] * 3


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_detector_matches_numpy_at_awkward_sizes(gpu):
    detect = Detector(gpu)
    for photo in (noise(1, 1), noise(1, 9), noise(37, 21)):
        assert np.array_equal(await detect(photo), reference.edges(photo))


def test_by_default_the_sample_photo_runs_on_each_backend(capfd):
    has_cuda = bool(anyio.run(aiogpu.devices, "cuda"))
    assert main([]) == 0
    out = capfd.readouterr().out
    assert "(opencl)" in out and "(vulkan)" in out
    assert ("(cuda)" in out) == has_cuda
    for figure in ("frames per second", "launches per submission", "worst stall", "6 of 6"):
        assert out.count(figure) == 2 + has_cuda
    photo = images.load(images.sample_photo())
    with Image.open("demo.png") as written:
        left, right = np.hsplit(np.asarray(written), 2)
    assert np.array_equal(left, photo[..., :3])
    assert np.array_equal(right[..., 0], reference.edges(photo))


def test_several_images_share_one_sheet(capfd):
    Image.fromarray(noise(5, 7)).save("a b é.png")
    Image.fromarray(RAMP).save("grey.bmp")
    assert main(["a b é.png", "grey.bmp", "--output", "new/sheet.png", "--device", "vulkan"]) == 0
    assert "(opencl)" not in capfd.readouterr().out
    with Image.open("new/sheet.png") as written:
        assert written.size == (14, 9)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_every_colour_mode_loads_as_it_looks(mode, tmp_path):
    Image.fromarray(RAMP).convert(mode).save("image.tiff")
    assert np.array_equal(images.load(tmp_path / "image.tiff")[..., 1], RAMP)


@pytest.mark.parametrize(("dtype", "name"), [("u2", "a.png"), ("i4", "a.tiff"), ("f4", "a.tiff")])
def test_deep_grey_is_scaled_and_not_clipped(dtype, name, tmp_path):
    Image.fromarray(np.array([[0, 13107, 65535]], dtype)).save(name)
    assert images.load(tmp_path / name)[0, :, 0].tolist() == [0, 51, 255]


def test_transparent_pixels_are_white(tmp_path):
    Image.fromarray(np.array([[[9, 9, 9, 0], [9, 9, 9, 255]]], np.uint8)).save("a.png")
    assert images.load(tmp_path / "a.png").tolist() == [[[255] * 4, [9, 9, 9, 255]]]


def test_a_photo_taken_sideways_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: turn clockwise
    Image.fromarray(RAMP).save("a.png", exif=exif)
    assert np.array_equal(images.load(tmp_path / "a.png")[..., 0], np.rot90(RAMP, -1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png"], "can't read missing.png: No such file"),
        (["notes.txt"], "notes.txt is not an image"),
        (["cut.png"], "can't read cut.png"),
        (["."], "can't read ."),
        (["a.png", "--device", "abacus"], "no device matches 'abacus'"),
        (["a.png", "--device", "vulkan", "--output", "notes.txt/b.png"], "can't write notes.txt"),
        (["a.png", "--device", "vulkan", "--output", "b.nope"], "can't write b.nope"),
    ],
)
def test_bad_input_gets_one_clear_line(arguments, message, tmp_path, capfd):
    Image.fromarray(noise(20, 20)).save("a.png")
    (tmp_path / "notes.txt").write_text("not a photo")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    assert main(arguments) == 1
    assert capfd.readouterr().err.startswith(f"error: {message}")
    assert not (tmp_path / "demo.png").exists()


def test_an_input_is_never_overwritten(capfd):
    with pytest.raises(SystemExit):
        main(["demo.png"])
    assert "demo.png is an input" in capfd.readouterr().err


def test_wrong_pixels_fail_the_demo(monkeypatch, tmp_path, capfd):
    Image.fromarray(RAMP).save("a.png")
    monkeypatch.setattr(reference, "edges", lambda photo: np.zeros(RAMP.shape))
    assert main(["a.png", "--device", "vulkan"]) == 1
    assert "wrong pixels" in capfd.readouterr().err
    assert not (tmp_path / "demo.png").exists()
