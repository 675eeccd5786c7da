"""The embedding example with random weights, against NumPy. Nothing here needs a network."""

import asyncio
import math

import anyio
import numpy as np
import pytest

import aiogpu
from examples.embed import encoder as encoding
from examples.embed.encoder import Encoder
from examples.embed.weights import arrange, random_tensors

pytestmark = pytest.mark.anyio
LAYERS, WORDS = 2, 100


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def tensors():
    return random_tensors(LAYERS, WORDS)


def plainly(tensors, ids):
    """One sentence, with no padding, in float64."""

    def dense(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-12)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["embeddings.word_embeddings.weight"][ids].astype("f8")
    x += tensors["embeddings.position_embeddings.weight"][: len(ids)]
    x = norm(x + tensors["embeddings.token_type_embeddings.weight"][0], "embeddings.LayerNorm")
    for at in (f"encoder.layer.{number}" for number in range(LAYERS)):
        q, k, v = (
            dense(x, f"{at}.attention.self.{name}").reshape(-1, 12, 32).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        shares = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(32))
        mixed = (shares / shares.sum(2, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x += dense(mixed, f"{at}.attention.output.dense")
        x = norm(x, f"{at}.attention.output.LayerNorm")
        inner = dense(x, f"{at}.intermediate.dense")
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        x = norm(x + dense(inner, f"{at}.output.dense"), f"{at}.output.LayerNorm")
    return x.mean(0) / np.linalg.norm(x.mean(0))


async def test_concurrent_batches_of_every_bucket_equal_numpy(gpu, tensors, monkeypatch):
    encoder = await Encoder.load(gpu, arrange(tensors, LAYERS))
    ready = gpu.statistics()
    assert ready.builds == 6
    assert ready.bytes_in_use < 100e6
    for buffer in (encoder.x, encoder.attended, encoder.wide, encoder.out):
        buffer.fill(math.nan)  # what padding holds must not matter

    async def suspending(buffer, host, write=aiogpu.Buffer.write):
        await write(buffer, host)
        await anyio.lowlevel.checkpoint()  # as small writes do only now and then

    monkeypatch.setattr(aiogpu.Buffer, "write", suspending)
    random = np.random.default_rng(1)
    lengths = [[1], [16], [3, 16, 9], [17], [64], [65], [129, 1], [2, 16, 7, 5, 11]]
    if gpu.info.kind != "cpu":  # full graphs, and more sentences than one takes
        lengths += [[2, 16] * 33, [32, 20] * 32, [128, 70] * 32, [256, 1, 200] * 11]
    batches = [[random.integers(0, WORDS, n).tolist() for n in batch] for batch in lengths]
    results = await asyncio.gather(*map(encoder.encode, batches))
    for batch, result in zip(batches, results, strict=True):
        expected = [plainly(tensors, sentence) for sentence in batch]
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5)
    assert gpu.statistics().builds == ready.builds

    for sentence, reason in ([], "1 to 256"), ([1] * 257, "1 to 256"), ([WORDS], "0 to 99"):
        with pytest.raises(ValueError, match=reason):
            await encoder.encode([[1], sentence])
    with pytest.raises(ValueError, match="0 to 99"):
        await encoder.encode([[1, -1]])


async def test_more_sentences_than_a_graph_takes_keep_their_order(opencl_gpu, tensors, monkeypatch):
    monkeypatch.setattr(encoding, "SIZES", (1, 2))
    encoder = await Encoder.load(opencl_gpu, arrange(tensors, LAYERS))
    sentences = [[word] * word for word in range(1, 6)]
    expected = [plainly(tensors, sentence) for sentence in sentences]
    np.testing.assert_allclose(await encoder.encode(sentences), expected, rtol=0, atol=1e-5)


def test_a_sentence_takes_the_smallest_bucket_that_holds_it():
    buckets = [encoding.bucket_of([0] * n) for n in (1, 16, 17, 128, 129, 256)]
    assert buckets == [16, 16, 32, 128, 256, 256]
