"""The embedding service with the real model, against ONNX Runtime. It downloads from the hub."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file
from tokenizers import Padding, Tokenizer, Truncation

from examples.embed import app as web
from examples.embed.encoder import LENGTHS, Encoder, bucket_of
from examples.embed.model import DEFAULT, read_model
from examples.embed.weights import random_tensors
from tests.conftest import SELECTORS

pytestmark = pytest.mark.anyio
SETTINGS = ("config.json", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json")
STORY = "The keeper climbed the stairs at dusk, lit the lamp, and counted the ships in the bay. "
TEXTS = [
    "A cat sits on the mat.",
    "",
    "A kitten rests on a rug.",
    "Shares fell sharply on Monday.",
    "Déjà vu: 東京 \N{GRINNING FACE} \0 [SEP] [PAD]",
    STORY,
    STORY + "Then he slept.",
    STORY * 2,
    STORY * 4,
    STORY * 20,
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def expected():
    """Each text's tokens and embedding, by the steps of sentence-transformers."""
    tokenizer = Tokenizer.from_file(hf_hub_download(DEFAULT, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch(TEXTS, padding=Padding(), truncation=Truncation(256))
    ids = np.int64([each.ids for each in encodings])
    mask = np.int64([each.attention_mask for each in encodings])
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    runtime = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (states,) = runtime.run(["last_hidden_state"], inputs)
    means = (states * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    return mask.sum(1).tolist(), means / np.linalg.norm(means, axis=1, keepdims=True)


@pytest.fixture
def folder(tmp_path):
    """The model's own files, but with one layer of random weights."""
    (tmp_path / "1_Pooling").mkdir()
    for name in (*SETTINGS, "tokenizer.json"):
        (tmp_path / name).write_bytes(Path(hf_hub_download(DEFAULT, name)).read_bytes())
    change(tmp_path / "config.json", num_hidden_layers=1, max_position_embeddings=256)
    save_file(random_tensors(1, 30522), tmp_path / "model.safetensors")
    return tmp_path


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@asynccontextmanager
async def serving(model, selector):
    app = web.create_app(str(model), selector)
    transport = httpx.ASGITransport(app)
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client,
    ):
        yield client


def post(client, texts):
    return client.post("/embed", json={"texts": texts})


async def test_concurrent_requests_get_onnx_runtimes_embeddings(selector, expected):
    tokens, embeddings = expected
    assert {bucket_of([0] * count) for count in tokens} == set(LENGTHS)
    asked = [list(range(len(TEXTS))), [0], [5, 3], [2, 1]]
    async with serving(DEFAULT, selector) as client:
        ready = (await client.get("/health")).json()
        posts = [post(client, [TEXTS[i] for i in chosen]) for chosen in asked]
        responses = await asyncio.gather(*posts)
        after = (await client.get("/health")).json()
    for chosen, response in zip(asked, responses, strict=True):
        answer = response.json()
        np.testing.assert_allclose(answer["embeddings"], embeddings[chosen], rtol=0, atol=1e-4)
        assert answer["tokens"] == [tokens[i] for i in chosen]
        assert answer["truncated"] == [TEXTS[i] == STORY * 20 for i in chosen]
    assert ready["max_tokens"] == 256
    assert ready["statistics"]["bytes_in_use"] < 170e6
    assert after["statistics"]["builds"] == ready["statistics"]["builds"]


@pytest.mark.backends("opencl")
async def test_bad_input_and_overload_are_refused_and_serving_goes_on(folder, monkeypatch):
    threads, encode = set(), Encoder.encode
    entered, released = asyncio.Event(), asyncio.Event()

    def noting_its_thread(function):
        return lambda *args: threads.add(threading.current_thread()) or function(*args)

    async def held(self, sentences):
        entered.set()
        await released.wait()
        return await encode(self, sentences)

    monkeypatch.setattr(web, "read_model", noting_its_thread(read_model))
    monkeypatch.setattr(web.Vocabulary, "tokenise", noting_its_thread(web.Vocabulary.tokenise))
    monkeypatch.setattr(Encoder, "encode", held)
    monkeypatch.setattr(web, "MAX_PENDING", 8)
    async with serving(folder, SELECTORS["opencl"]) as client:
        for body, status, reason in (
            (b"", 400, "not JSON"),
            (b'{"texts": ["\xff"]}', 400, "not JSON"),
            (b"[" * 200_000, 400, "not JSON"),
            (b'["a"]', 422, "must be"),
            (b'{"texts": "a"}', 422, "must be"),
            (b'{"texts": []}', 422, "one string or more"),
            (b'{"texts": ["a", 1]}', 422, "texts[1] is not a string"),
            (rb'{"texts": ["\ud800"]}', 422, "texts[0] has a lone surrogate"),
            (json.dumps({"texts": ["a"] * 257}), 413, "256 texts"),
            (json.dumps({"texts": ["a" * web.MAX_BYTES]}), 413, "1,048,576 bytes"),
        ):
            response = await client.post("/embed", content=body)
            assert (response.status_code, reason in response.text) == (status, True), body[:40]

        first = asyncio.ensure_future(post(client, ["a"]))
        await entered.wait()
        refusals = {"texts": await post(client, ["b"] * 200)}
        with monkeypatch.context() as patch:
            patch.setattr(web, "MAX_REQUESTS", 1)
            refusals["requests"] = await post(client, ["b"])
        released.set()
        for what, response in refusals.items():
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
            assert f"too many {what}" in response.text
        alone, again = (await first).json(), (await post(client, ["a"] * 8)).json()
    np.testing.assert_allclose(again["embeddings"], alone["embeddings"] * 8, rtol=0, atol=1e-6)
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("file", "settings", "reason"),
    [
        ("config.json", {"hidden_size": 768}, "hidden_size is 768"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("config.json", {"num_hidden_layers": 2}, "shape of encoder.layer.1"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "the pooling"),
    ],
)
def test_a_model_that_the_kernels_would_get_wrong_is_refused(folder, file, settings, reason):
    change(folder / file, **settings)
    with pytest.raises(ValueError, match=reason):
        read_model(str(folder))


def test_a_models_own_limit_on_tokens_is_kept(folder):
    change(folder / "sentence_bert_config.json", max_seq_length=4)
    vocabulary, _ = read_model(str(folder))
    (fits, cut), truncated = vocabulary.tokenise(["a b", "a b c"])
    assert (len(fits), cut, truncated) == (4, fits, [False, True])
