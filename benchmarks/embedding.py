"""Times the embedding example's encoder beside the same model in PyTorch's eager mode.

Both take lists of token ids and give a NumPy array, in float32, with the same random weights.
"""

import argparse
import asyncio
import gc
import sys
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from importlib import metadata, util
from pathlib import Path

import numpy as np

import aiogpu
from benchmarks.measure import Row, against, carrying_on, failures, finish, interleave, print_table
from examples.embed.encoder import Encoder
from examples.embed.kernels import EPSILON, HEADS, INNER, LONGEST, WIDTH
from examples.embed.weights import Tensors, arrange, random_tensors

LAYERS, WORDS = 6, 30522  # all-MiniLM-L6-v2's
PEER = "PyTorch eager"
# Sentences, tokens in each, and the most of the peer's time that ours may take.
CASES = ((1, 10, 0.5), (64, 32, None), (64, 128, None))
TOLERANCE = 1e-4
ROUNDS = 5

Peer = Callable[[list[list[int]]], np.ndarray]


def load_peer(tensors: Tensors) -> Peer | None:
    """On PyTorch's first CUDA device."""
    if not (util.find_spec("torch") and util.find_spec("transformers")):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    from transformers import BertConfig, BertModel

    torch.set_float32_matmul_precision("highest")  # no TF32
    config = BertConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        intermediate_size=INNER,
        hidden_act="gelu",
        layer_norm_eps=EPSILON,
        max_position_embeddings=LONGEST,
    )
    model = BertModel(config, add_pooling_layer=False)
    # Not `load_state_dict`, whose keys include a buffer of positions in some versions.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.from_numpy(tensors[name]))
    model = model.eval().to("cuda")

    def encode(sentences: list[list[int]]) -> np.ndarray:
        # The sentences are of one length, so it is spared the mask that a service would need.
        with torch.inference_mode():
            ids = torch.from_numpy(np.array(sentences, np.int64)).to("cuda")
            states = model(input_ids=ids)[0]
            return torch.nn.functional.normalize(states.mean(1), dim=1).cpu().numpy()

    return encode


async def awaited(peer: Peer, sentences: list[list[int]]) -> np.ndarray:
    return peer(sentences)  # on the loop, as a thread would only add to its time


async def measure(
    encoder: Encoder, backend: str, peer: Peer | None, seconds: float, known: dict[int, np.ndarray]
) -> AsyncIterator[Row]:
    """`known` keeps each case's first result, which all the others must equal."""
    for case, (count, tokens, target) in enumerate(CASES):
        sentences = np.random.default_rng(case).integers(0, WORDS, (count, tokens)).tolist()
        contenders = {"ours": partial(encoder.encode, sentences)}
        if peer:
            contenders[PEER] = partial(awaited, peer, sentences)
        for name, work in contenders.items():
            result = await work()
            first = known.setdefault(case, result)
            np.testing.assert_allclose(
                result, first, rtol=0, atol=TOLERANCE, equal_nan=False, err_msg=name
            )
        start = time.perf_counter()
        for work in contenders.values():
            await work()
        runs = seconds / (time.perf_counter() - start)
        each = max(1, int(runs / (ROUNDS + 1)))
        rounds, warm_ups = (ROUNDS, 1) if runs >= 1 else (1, 0)  # a CPU takes seconds for each
        figures = await interleave(rounds, each, warm_ups, **contenders)
        what = f"embed {count} sentence{'s' * (count > 1)} of {tokens} tokens"
        at_most = {PEER: target} if target else None
        for row in against(backend, what, "ms", figures, 1e3, at_most):
            yield row


async def run(selectors: list[str | None], seconds: float) -> tuple[list[str], list[Row]]:
    tensors = random_tensors(LAYERS, WORDS)
    weights, peer = arrange(tensors, LAYERS), None
    with carrying_on(PEER):
        peer = load_peer(tensors)
    notes = [f"{PEER} is left out: it needs torch, transformers and a CUDA device"]
    if peer:
        notes = [", ".join(f"{n} {metadata.version(n)}" for n in ("torch", "transformers"))]
    gc.freeze()  # or a full collection would walk all of PyTorch in someone's time
    rows: list[Row] = []
    known: dict[int, np.ndarray] = {}
    for selector in selectors:
        with carrying_on(selector or "the default device"):
            async with aiogpu.open(selector) as gpu:
                start = time.perf_counter()
                encoder = await Encoder.load(gpu, weights)
                notes.append(
                    f"{gpu.backend}: {gpu.info.name}; ready in {time.perf_counter() - start:.1f} s,"
                    f" with {gpu.statistics().bytes_in_use / 1e6:.0f} MB in use"
                )
                async for row in measure(encoder, gpu.backend, peer, seconds, known):
                    rows.append(row)
                    row.announce()
    return notes, rows


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embedding", description=__doc__)
    parser.add_argument("selectors", nargs="*", help="such as cuda vulkan; else the best device")
    parser.add_argument("--seconds", type=float, default=0.7, help="for each row of the table")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    notes, rows = asyncio.run(run(arguments.selectors or [None], arguments.seconds))
    print("", *notes, "", sep="\n")
    print_table(rows)
    return finish({"notes": notes, "errors": failures}, rows, arguments.json)


if __name__ == "__main__":
    sys.exit(main())
