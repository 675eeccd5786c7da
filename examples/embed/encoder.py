"""From token ids to embeddings, with a graph for each length bucket and batch size."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

import aiogpu

from . import kernels
from .kernels import ADD, GELU, GROUP, INNER, LONGEST, PADDING, STORE, WIDTH
from .weights import Weights

LENGTHS = (16, 32, 64, 128, LONGEST)
SIZES = (1, 4, 16, 64)
MAX_ROWS = 8192  # tokens and padding in one replay, which sets the memory for activations
FEW_ROWS = 128  # up to here, the tall product has too few tiles to fill a large GPU

Sentence = Sequence[int]


def bucket_of(sentence: Sentence) -> int:
    if not 0 < len(sentence) <= LONGEST:
        raise ValueError(f"a sentence has 1 to {LONGEST} tokens, not {len(sentence)}")
    return next(length for length in LENGTHS if length >= len(sentence))


def sizes_for(length: int) -> list[int]:
    return [min(size, MAX_ROWS // length) for size in SIZES]


@dataclass
class Encoder:
    """All its graphs work in the same five buffers, so the device runs one batch at a time."""

    embeddings: list[aiogpu.Buffer]
    layers: list[dict[str, list[aiogpu.Buffer]]]
    ids: aiogpu.Buffer
    x: aiogpu.Buffer
    attended: aiogpu.Buffer
    wide: aiogpu.Buffer  # the queries, keys and values, and later the feed-forward activations
    out: aiogpu.Buffer

    def __post_init__(self) -> None:
        self._graphs: dict[tuple[int, int], aiogpu.Graph] = {}
        self._turn = asyncio.Lock()

    @classmethod
    async def load(cls, gpu: aiogpu.Device, weights: Weights) -> Self:
        """Uploads, builds, records and warms up, so that no request waits for any of that."""

        async def upload(arrays: list[np.ndarray]) -> list[aiogpu.Buffer]:
            return [(await gpu.array(array)).readonly() for array in arrays]

        self = cls(
            await upload(weights.embeddings),
            [{step: await upload(each[step]) for step in each} for each in weights.layers],
            ids=await gpu.empty(MAX_ROWS, "i4"),
            x=await gpu.zeros((MAX_ROWS, WIDTH), "f4"),
            attended=await gpu.zeros((MAX_ROWS, WIDTH), "f4"),
            wide=await gpu.zeros(MAX_ROWS * INNER, "f4"),
            out=await gpu.zeros((SIZES[-1], WIDTH), "f4"),
        )
        await self._build()
        self.ids.fill(PADDING)  # which the costly kernels skip
        for length in LENGTHS:
            for size in sizes_for(length):
                with gpu.record() as graph:
                    self._launch(size, length)
                self._graphs[size, length] = graph
        if gpu.info.kind == "cpu":  # it would take a minute, so only run each kernel once
            warming = [self._graphs[1, LENGTHS[0]], self._graphs[1, LONGEST]]
        else:  # each becomes a CUDA graph at its second replay
            warming = [*self._graphs.values()] * 2
        for graph in warming:
            await graph.replay()
        return self

    async def encode(self, sentences: Sequence[Sentence]) -> np.ndarray:
        """A row of unit length for each sentence. All are padded to the longest one's bucket."""
        length = max(map(bucket_of, sentences))
        most = sizes_for(length)[-1]
        batches = (sentences[start : start + most] for start in range(0, len(sentences), most))
        return np.concatenate([await self._run(batch, length) for batch in batches])

    async def _run(self, sentences: Sequence[Sentence], length: int) -> np.ndarray:
        size = next(size for size in sizes_for(length) if size >= len(sentences))
        ids = np.full((size, length), PADDING, np.int32)
        for row, sentence in zip(ids, sentences, strict=False):
            row[: len(sentence)] = sentence
        # Kernels don't check their indices, and would take a negative id for padding.
        vocabulary = len(self.embeddings[0])
        if ids.max() >= vocabulary or np.count_nonzero(ids >= 0) != sum(map(len, sentences)):
            raise ValueError(f"token ids go from 0 to {vocabulary - 1}")
        # Work runs in the order that it was queued. The write may suspend, so it needs the lock.
        # The read is queued before any other task runs, and the next batch can queue behind it.
        async with self._turn:
            await self.ids[: ids.size].write(ids.reshape(-1))
            self._graphs[size, length].replay()
        return await self.out[: len(sentences)].read()

    async def _build(self) -> None:
        """All at once. Only the arguments' types and dimensions matter."""
        ids, x, pair = self.ids, self.x, self.layers[0]["merge"]
        await asyncio.gather(
            kernels.tall_product.build(ids, x, *pair, x, STORE, local=(GROUP, 1)),
            kernels.short_product.build(x, *pair, x, STORE, local=(GROUP, 1)),
            kernels.attend.build(ids, x, x, LONGEST, local=(GROUP, 1)),
            kernels.look_up.build(ids, *self.embeddings, x, LONGEST, local=GROUP),
            kernels.normalise.build(*self.layers[0]["first_norm"], x, local=GROUP),
            kernels.pool.build(ids, x, x, LONGEST, local=GROUP),
        )

    def _launch(self, size: int, length: int) -> None:
        """The whole model: seven launches for each layer, and two more."""
        rows = size * length
        ids, x, attended = self.ids[:rows], self.x[:rows], self.attended[:rows]
        qkv = self.wide[: rows * 3 * WIDTH].reshape(rows, -1)
        inner = self.wide[: rows * INNER].reshape(rows, -1)

        def product(
            source: aiogpu.Buffer, pair: list[aiogpu.Buffer], out: aiogpu.Buffer, then: int
        ) -> None:
            columns = out.shape[1]
            if rows <= FEW_ROWS:
                items = columns // kernels.PATCH_COLUMNS * GROUP, rows // kernels.PATCH_ROWS
                kernels.short_product(items, source, *pair, out, then, local=(GROUP, 1))
            else:
                items = columns // kernels.TILE * GROUP, rows // kernels.TILE
                kernels.tall_product(items, ids, source, *pair, out, then, local=(GROUP, 1))

        lanes, heads = rows * kernels.LANES, (kernels.HEADS * GROUP, rows // kernels.BLOCK)
        kernels.look_up(lanes, ids, *self.embeddings, x, length, local=GROUP)
        for layer in self.layers:
            product(x, layer["qkv"], qkv, STORE)
            kernels.attend(heads, ids, qkv, attended, length, local=(GROUP, 1))
            product(attended, layer["merge"], x, ADD)
            kernels.normalise(lanes, *layer["first_norm"], x, local=GROUP)
            product(x, layer["widen"], inner, GELU)
            product(inner, layer["narrow"], x, ADD)
            kernels.normalise(lanes, *layer["second_norm"], x, local=GROUP)
        kernels.pool(size * GROUP, ids, x, self.out[:size], length, local=GROUP)
