"""The PyTorch example, against the plain model. Its weights are random."""

import asyncio
import copy
import io
from contextlib import asynccontextmanager

import httpx
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from examples import classify
from tests.conftest import SELECTORS

pytestmark = [pytest.mark.anyio, pytest.mark.needs("torch", "torchvision")]
TOLERANCE = 0.1  # cuDNN convolves in TF32


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torchvision.models.resnet18().eval()


def file_of(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def photo(number, size=(300, 260)):
    """Its channels differ, and its sides, so that a kernel which mixed them up would show."""
    random = np.random.default_rng(number)
    coarse = random.integers(0, 100, (5, 7, 3)) + random.integers(0, 156, 3)
    return Image.fromarray(coarse.astype("u1")).resize(size)


def plainly(model, images):
    """The probabilities by torchvision's own transforms, on the CPU."""
    transforms = torchvision.transforms.functional
    mean, deviation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    planes = [transforms.normalize(transforms.to_tensor(i.copy()), mean, deviation) for i in images]
    with torch.no_grad():
        return model(torch.stack(planes)).softmax(1).numpy()


@asynccontextmanager
async def serving(model):
    app = classify.create_app(copy.deepcopy(model), SELECTORS["cuda"])
    transport = httpx.ASGITransport(app)
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client,
    ):
        yield client, app.state.batcher


async def test_the_kernel_prepares_every_pixel_as_torchvision_does(cuda_gpu):
    images = list(np.random.default_rng(0).integers(0, 256, (3, 224, 224, 3), "u1"))
    classify_all = await classify.load(cuda_gpu, flatten := torch.nn.Flatten())
    np.testing.assert_allclose(await classify_all(images), plainly(flatten, images), rtol=1e-3)


@pytest.mark.backends("cuda")
async def test_each_request_gets_the_plain_models_answer_or_a_refusal(model, monkeypatch):
    files = [file_of(photo(number)) for number in range(11)]
    images = [classify.decode(file) for file in files]
    expected = plainly(model, images)
    assert not np.allclose(expected[0], expected[1], rtol=5 * TOLERANCE)
    async with serving(model) as (client, batcher):
        # One batch, which has to be padded.
        np.testing.assert_allclose(await asyncio.gather(*map(batcher, images)), expected, TOLERANCE)
        posts = [client.post("/classify", content=body) for body in (b"text", *files)]
        refused, *answered = await asyncio.gather(*posts)
        monkeypatch.setattr(classify, "MAX_BYTES", 100)
        assert (await client.post("/classify", content=files[0])).status_code == 413
    assert refused.status_code == 415
    for response, right in zip(answered, expected, strict=True):
        best = response.json()
        probabilities = [each["probability"] for each in best]
        np.testing.assert_allclose(probabilities, np.sort(right)[::-1][:5], TOLERANCE)
        # Near ties may fall either way, and two of ImageNet's labels come twice.
        near = np.flatnonzero(right > (1 - 2 * TOLERANCE) * right.max())
        assert best[0]["label"] in [classify.LABELS[index] for index in near]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
@pytest.mark.parametrize("size", [(1, 1), (900, 3)])
def test_any_image_is_decoded_to_one_shape(mode, size):
    pixels = classify.decode(file_of(photo(0, size).convert(mode)))
    assert (pixels.shape, pixels.dtype) == ((224, 224, 3), np.uint8)


def test_a_bad_image_is_refused_with_its_reason(monkeypatch):
    monkeypatch.setattr(classify, "MAX_PIXELS", 100_000)
    for body, status, reason in (
        (b"", 415, "not an image"),
        (file_of(photo(0), "TIFF"), 415, "JPEG, PNG, WEBP"),
        (file_of(photo(0))[:2000], 400, "damaged"),
        (file_of(photo(0, (400, 400))), 413, "100,000 pixels"),
    ):
        with pytest.raises(classify.HTTPException, match=reason) as refusal:
            classify.decode(body)
        assert refusal.value.status_code == status
