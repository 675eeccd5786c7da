"""Ray Serve replicas that filter images, each on the GPU that Ray gave it."""

import asyncio
import os
from collections import Counter

import numpy as np
import ray
from ray import serve

import aiogpu

from ..service.filters import Filters, reference
from . import cluster


@serve.deployment(
    max_ongoing_requests=16, max_queued_requests=256, logging_config={"enable_access_log": False}
)
class ImageFilter:
    # Serve awaits an async constructor on the loop that will run the requests.
    async def __init__(self, backend: str | None) -> None:  # type: ignore[misc]
        # Ray names this replica's card in CUDA_VISIBLE_DEVICES, and all backends honour that.
        self.gpu = await aiogpu.open(backend)
        self.filters = await Filters.load(self.gpu)
        self.label = f"process {os.getpid()}, GPUs {ray.get_gpu_ids()}, {self.gpu!r}"

    async def __call__(self, name: str, pixels: np.ndarray) -> tuple[np.ndarray, str]:
        return await self.filters.apply(name, pixels), self.label

    async def check_health(self) -> None:
        """Raises once the device is lost, and Serve then replaces the replica."""
        self.gpu.fence()

    async def __del__(self) -> None:
        if hasattr(self, "gpu"):
            await self.gpu.aclose()


async def send_requests(handle: serve.handle.DeploymentHandle) -> None:
    images = np.random.default_rng(0).integers(0, 256, (64, 48, 64, 4), "u1")
    answers = await asyncio.gather(*(handle.remote("sharpen", image) for image in images))
    for image, (filtered, _) in zip(images, answers, strict=True):
        np.testing.assert_array_equal(filtered, reference("sharpen", image))
    for label, count in Counter(label for _, label in answers).items():
        print(f"{count} images by {label}")
    print(f"all {len(answers)} match NumPy")


def main() -> None:
    arguments = cluster.parse_arguments(__doc__)
    with cluster.local_cluster(arguments.workers, arguments.gpus) as share:
        serve.start(proxy_location="Disabled")  # requests come through a handle, not over HTTP
        try:
            replicas = ImageFilter.options(
                num_replicas=arguments.workers, ray_actor_options={"num_gpus": share}
            )
            asyncio.run(send_requests(serve.run(replicas.bind(arguments.device))))
        finally:
            serve.shutdown()


if __name__ == "__main__":
    main()
