"""Ray Data `map_batches` over images, each worker on the GPU that Ray gave it."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator
from functools import partial

import numpy as np
import ray.data

import aiogpu

from ..service.filters import Filters, reference
from . import cluster

Batch = dict[str, np.ndarray]


class FilterImages:
    def __init__(self, backend: str | None) -> None:
        self.backend = backend
        self.loading: asyncio.Task[Filters] | None = None

    async def load(self) -> Filters:
        # Ray names this worker's card in CUDA_VISIBLE_DEVICES, and all backends honour that.
        # Ray Data has no hook for closing, so the device lasts as long as the worker's process.
        return await Filters.load(await aiogpu.open(self.backend))

    async def __call__(self, batch: Batch) -> AsyncIterator[Batch]:
        # A device belongs to the loop that opened it, and the constructor runs outside Ray's.
        self.loading = self.loading or asyncio.create_task(self.load())
        filters = await self.loading
        async with aiogpu.pipeline(batch["image"], partial(filters.apply, "edges")) as results:
            filtered = np.stack([image async for image in results])
        label = f"process {os.getpid()}, GPUs {ray.get_gpu_ids()}, {filters.gpu!r}"
        yield {**batch, "filtered": filtered, "worker": np.full(len(filtered), label)}


def main() -> None:
    arguments = cluster.parse_arguments(__doc__)
    images = np.random.default_rng(0).integers(0, 256, (8, 8, 48, 64, 4), "u1")
    with cluster.local_cluster(arguments.workers, arguments.gpus) as share:
        dataset = ray.data.from_numpy(list(images)).rename_columns({"data": "image"})
        rows = dataset.map_batches(
            FilterImages,
            fn_constructor_args=(arguments.device,),
            batch_size=8,
            compute=ray.data.ActorPoolStrategy(size=arguments.workers),
            num_gpus=share,
        ).take_all()
        for row in rows:
            np.testing.assert_array_equal(row["filtered"], reference("edges", row["image"]))
        for label, count in Counter(row["worker"] for row in rows).items():
            print(f"{count} images by {label}")
        print(f"all {len(rows)} match NumPy")


if __name__ == "__main__":
    main()
