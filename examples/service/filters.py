"""All of the service's GPU work."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

import aiogpu

HERE = Path(__file__).parent
KERNELS = {
    "opencl": ("convolve.cl", "convolve"),
    "vulkan": ("convolve.comp", "main"),
    "cuda": ("convolve.cu", "convolve"),
}
GROUP = (16, 8)  # work-items in a group, as the shader declares

_SAME = np.pad([[256]], 2)
_BLUR = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1])
WEIGHTS = {  # 5x5, in 256ths
    "blur": _BLUR,
    "sharpen": 3 * _SAME - 2 * _BLUR,
    "edges": 8 * (_SAME - _BLUR),
    "emboss": 256 * np.pad([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]], 1),
}


@dataclass(frozen=True)
class Filters:
    """A device with its kernel and weights, which all requests share."""

    gpu: aiogpu.Device
    convolve: aiogpu.Kernel
    weights: dict[str, aiogpu.Buffer]

    @classmethod
    async def load(cls, gpu: aiogpu.Device) -> Self:
        file, kernel = KERNELS[gpu.backend]
        convolve = gpu.build(HERE / file)[kernel]
        # Read-only, so that requests which share them never wait for each other.
        weights = {
            name: (await gpu.array(values.astype("i4"))).readonly()
            for name, values in WEIGHTS.items()
        }
        filters = cls(gpu, await convolve, weights)
        # A driver may compile again at the first launch. Pay for that before the first request.
        await filters.apply("blur", np.zeros((1, 1, 4), "u1"))
        return filters

    def largest(self) -> tuple[int, int]:
        """The greatest width and height that one launch covers."""
        across, down, _ = self.gpu.info.limits.max_groups
        return across * GROUP[0], down * GROUP[1]

    async def apply(self, name: str, pixels: np.ndarray) -> np.ndarray:
        """Filters an RGBA image of shape (height, width, 4)."""
        height, width, _ = pixels.shape
        # One group size for every image, since some drivers compile once for each.
        groups = aiogpu.Groups(math.ceil(width / GROUP[0]), math.ceil(height / GROUP[1]))
        # If this call is cancelled, the stream withdraws what the device has not been given yet.
        async with self.gpu.stream():
            source = (await self.gpu.array(pixels)).view("u4")
            target = await self.gpu.empty(source.shape, "u4")
            self.convolve(groups, source, self.weights[name], target, width, height, local=GROUP)
            return await target.view("u1").read()


def reference(name: str, pixels: np.ndarray) -> np.ndarray:
    """The same filter in NumPy, to check against."""
    padded = np.pad(pixels[..., :3].astype("i4"), ((2, 2), (2, 2), (0, 0)), mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), axis=(0, 1))
    colour = (np.einsum("yxcji,ji->yxc", windows, WEIGHTS[name]) + 128) >> 8
    return np.dstack([colour.clip(0, 255).astype("u1"), pixels[..., 3]])
