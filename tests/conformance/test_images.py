"""Images as memory: making, moving, ordering and pooling them."""

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import Slot, _testing
from aiogpu._testing import Calls
from tests import kernels
from tests.conformance.core import GatedStreams, holds, one_loop, settle
from tests.conformance.imaging import filled, with_images

pytestmark = [pytest.mark.anyio, with_images]

CHANNELS = [f"{bits}{kind}" for bits in (8, 16) for kind in ("unorm", "snorm", "uint", "sint")]
CHANNELS += ["16float", "32uint", "32sint", "32float"]
PACKED = ["rgb10a2unorm", "rgb10a2uint", "rg11b10ufloat"]
FORMATS = [
    *(order + channel for order in ("r", "rg", "rgba") for channel in CHANNELS),
    *("rgba8unorm-srgb", "bgra8unorm", "bgra8unorm-srgb", "r64uint", "r64sint", *PACKED),
]
SHAPES = [((37,), None), ((37,), 3), ((5, 37), None), ((5, 37), 3), ((4, 5, 37), None)]


@one_loop
@pytest.mark.parametrize(("shape", "layers"), SHAPES, ids=str)
@pytest.mark.parametrize("format", ["r8uint", "rgba8unorm", "r32float", "rgba16float"])
async def test_writing_reading_filling_and_copying(gpu, shape, layers, format):
    image, host = await filled(gpu, shape, format, layers)
    assert (image.shape, image.layers, image.format) == (shape, layers, format)
    assert host.shape == (layers,) * bool(layers) + shape + (4,) * ("rgba" in format)
    assert host.dtype == image.dtype
    twin, buffer = (
        await gpu.image(shape, format, layers=layers),
        await gpu.empty(host.shape, host.dtype),
    )
    twin.copy_from(image.readonly())
    buffer.copy_from(twin)
    twin.fill(7)
    image.fill(0)
    image.copy_from(buffer)
    assert_array_equal([await image.read(), await buffer.read()], [host, host])
    assert await holds(twin, 7)


@one_loop
async def test_every_format_keeps_its_texels_and_is_filled_exactly(gpu):
    offered = []
    for name in FORMATS:
        try:
            image, host = await filled(gpu, (3, 5), name)
        except aiogpu.UnsupportedError as error:
            assert all(each in str(error).partition("it has: ")[2].split(", ") for each in offered)
            continue
        offered.append(name)
        assert_array_equal(await image.read(), host, name)
        texels = [[1.5, -2, 1e-3, 60000]]
        if name in PACKED:
            texels = [[0x3C1E0BC1], [0]]
        elif image.dtype.kind != "f":
            info = np.iinfo(image.dtype)
            texels = [[info.max, info.min + 1, 1, 0], [3, info.max // 2, info.max - 1, 100]]
        for texel in texels:
            texel = np.array(texel[: host[0, 0].size], image.dtype)
            image.fill(texel)
            assert_array_equal(await image.read(), np.resize(texel, host.shape), name)
    assert {"r32float", "r32uint", "rgba8unorm", "bgra8unorm", "rgba16float"} <= {*offered}


@pytest.mark.parametrize(
    ("shape", "format", "layers"),
    [
        ((1100, 1300), "rgba16float", None),
        ((1001, 2003), "r8unorm", 5),
        ((70, 190, 210), "r32float", None),
        ((2000,), "rgba32float", 100),
    ],
    ids=str,
)
async def test_large_images(gpu, shape, format, layers):
    image, host = await filled(gpu, shape, format, layers)
    assert_array_equal(await image.read(), host)
    room = await gpu.pinned(host.size + 1, host.dtype)
    for pinned in (room[:-1].reshape(host.shape), room[1:].reshape(host.shape)):
        pinned[...] = host = host[::-1]
        await image.write(pinned)
        pinned[...] = 0
        assert_array_equal(await image.read(out=pinned), host)


@one_loop
@pytest.mark.parametrize("shape", [(6, 7), (600, 700)])
async def test_copies_take_any_view_of_a_buffer(gpu, shape):
    (h, w), (image, host) = shape, await filled(gpu, shape, "rgba16uint")
    wide = await gpu.zeros((h + 2, 2 * w, 5), "u2")
    flat = await gpu.zeros(host.size + 1, "u2")
    for view in (wide[1:-1, ::2, 1:], flat[1:].reshape(host.shape)):
        view.copy_from(image)
        image.fill(0)
        image.copy_from(view)
        assert_array_equal([await view.read(), await image.read()], [host, host])
    assert (await wide.read()).sum() == host.sum()


async def test_work_on_an_image_is_ordered(gpu):
    image, other = [await gpu.image((4, 4), "r32uint") for _ in range(2)]
    out = await gpu.zeros((4, 4), "u4")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: image.fill(1))
        held = [out.copy_from(image), image.fill(2)]
        await other.fill(3)
        await settle(gpu)
        assert {task.status for task in held} == {"pending"}
    assert await holds(out, 1) and await holds(image, 2)


@one_loop
async def test_an_image_that_waits_for_the_device_holds_up_no_buffer(tap, selector):
    async with aiogpu.open(selector) as gpu, anyio.create_task_group() as group:
        tap.stall()
        group.start_soon(gpu.image, (8, 8), "r32float")
        await kernels.until(lambda: tap.count(Calls.POLL))
        with anyio.fail_after(30):
            assert (await gpu.empty(5 << 20, "u1")).nbytes == 5 << 20
        tap.resume()


@one_loop
async def test_images_are_pooled_counted_and_zeroed_again(selector):
    async with aiogpu.open(selector, memory_limit=3 << 20) as gpu:
        image, _ = await filled(gpu, (512, 512), "rgba8unorm")
        memory = _testing.memory_of(image)
        assert gpu.statistics().bytes_in_use == 1 << 20
        with pytest.raises(aiogpu.OutOfMemoryError, match="memory_limit"):
            await gpu.image((768, 768), "rgba8unorm")
        await gpu.fence()
        image.release()
        assert gpu.statistics().bytes_in_use == 0
        unlike = await gpu.image((512, 512), "r32float")
        again = await gpu.image((512, 512), "rgba8unorm")
        assert _testing.memory_of(again) is memory is not _testing.memory_of(unlike)
        assert await holds(again, 0)
        for width in range(400, 420):
            (await gpu.image((512, width), "rgba8unorm")).fill(1)
        await gpu.fence()
        assert gpu.statistics().bytes_pooled <= 2 << 20
        with pytest.raises(aiogpu.ClosedError, match="image was released"):
            image.fill(0)


@one_loop
async def test_an_image_in_a_slot(gpu):
    (first, _), second = await filled(gpu, (3, 4), "r32sint"), await gpu.image((3, 4), "r32sint")
    out, slot = await gpu.zeros((3, 4), "i4"), Slot("source", first)
    with gpu.record() as graph:
        out.copy_from(slot)
    second.fill(-5)
    graph.replay(source=second)
    assert await holds(out, -5) and slot.shape == (3, 4)
    for unlike in (out, await gpu.image((4,), "r32sint", layers=3)):
        with pytest.raises(aiogpu.ArgumentError, match="slot 'source'"):
            graph.replay(source=unlike)


@one_loop
async def test_showing_an_image_never_waits(gpu):
    image = await gpu.image((3, 4), "rgba8unorm", layers=2)
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: image.fill(1))
        for text in (repr(image), image._repr_html_()):
            assert "(3, 4) rgba8unorm in 2 layers" in text and "<img" not in text
        with pytest.raises(aiogpu.ArgumentError, match=r"await image\.read"):
            np.asarray(image)
    assert not [name for name in dir(image) if "png" in name or "jpeg" in name]


@one_loop
async def test_bad_images(gpu):
    for arguments, layers, kind, words in [
        (((), "r32float"), None, aiogpu.ArgumentError, r"\(h, w\)"),
        (((4, 0), "r32float"), None, aiogpu.ArgumentError, "no 0"),
        (((2, 2, 2, 4), "r32float"), None, aiogpu.ArgumentError, "no channels"),
        (((2, 2, 2), "r32float"), 2, aiogpu.ArgumentError, "layers of 3-D"),
        ((4, "r32float"), 0, aiogpu.ArgumentError, "layers"),
        ((4, np.float32), None, aiogpu.ArgumentError, "such as 'r32float'"),
        ((4, "rgb8unorm"), None, aiogpu.UnsupportedError, "it has: .*rgba8unorm"),
        (((1, 1 << 70), "r32float"), None, aiogpu.UnsupportedError, "at most"),
        ((4, "r32float"), 1 << 30, aiogpu.UnsupportedError, "layers"),
    ]:
        with pytest.raises(kind, match=words):
            await gpu.image(*arguments, layers=layers)
    image = await gpu.image((2, 3), "rgba8unorm")
    deep = await gpu.image((2, 3, 4), "rgba8unorm")
    unlike, signed = await gpu.image((2, 3), "rgba8uint"), await gpu.image(3, "r16snorm")
    for use, words in [
        (lambda: image.write(np.zeros((2, 3), "u1")), "channels last"),
        (lambda: image.write(np.zeros((2, 3, 4), "f4")), "image has uint8"),
        (lambda: image.write(np.zeros((2, 3, 4), "f4")), "255 stands for 1.0"),
        (lambda: image.write(np.zeros((2, 3, 3), "u1")), "Pad RGB"),
        (lambda: deep.write(np.zeros((2, 3, 4), "u1")), "leave the channels out"),
        (lambda: image.fill(1.0), "255 stands for 1.0"),
        (lambda: image.fill((1, 2, 3)), "4 channels"),
        (lambda: image.fill(0.5), "uint8"),
        (lambda: signed.fill(-32768), "-32767"),
        (lambda: image.readonly().fill(0), "readonly"),
        (lambda: image.copy_from(unlike), "alike"),
        (lambda: image.copy_from(image), "overlap"),
        (lambda: gpu.foreign(print, "numpy")(image), "not an image"),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=words):
            await use()
