"""All of the service's GPU work."""

from dataclasses import dataclass
from typing import Self

import numpy as np

import aiogpu
from aiogpu import lang

GROUP = (16, 8)  # one size for every image, since some drivers compile once for each

_SAME = np.pad([[256]], 2)
_BLUR = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1])
WEIGHTS = {  # 5x5, in 256ths
    "blur": _BLUR,
    "sharpen": 3 * _SAME - 2 * _BLUR,
    "edges": 8 * (_SAME - _BLUR),
    "emboss": 256 * np.pad([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]], 1),
}


def clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def level(total: int) -> np.uint32:
    """A channel's byte, from its sum in 256ths."""
    return np.uint32(clamp((total + 128) >> 8, 0, 255))


@aiogpu.kernel
def convolve(source: np.ndarray, weights: np.ndarray, target: np.ndarray) -> None:
    """A 5x5 convolution of RGBA pixels, each a uint32. Alpha is kept and edges repeat."""
    x, y = lang.index(2)
    height, width = source.shape
    red, green, blue = 0, 0, 0
    for j in range(5):
        for i in range(5):
            row, column = clamp(y + j - 2, 0, height - 1), clamp(x + i - 2, 0, width - 1)
            pixel = np.int32(source[row, column])  # or the products would be of 64 bits
            red += weights[j, i] * (pixel & 255)
            green += weights[j, i] * (pixel >> 8 & 255)
            blue += weights[j, i] * (pixel >> 16 & 255)
    alpha = source[y, x] & 0xFF000000
    target[y, x] = level(red) | level(green) << 8 | level(blue) << 16 | alpha


@dataclass(frozen=True)
class Filters:
    """A device with its weights, which all requests share."""

    gpu: aiogpu.Device
    weights: dict[str, aiogpu.Buffer]

    @classmethod
    async def load(cls, gpu: aiogpu.Device) -> Self:
        # Read-only, so that requests which share them never wait for each other.
        weights = {
            name: (await gpu.array(values.astype("i4"))).readonly()
            for name, values in WEIGHTS.items()
        }
        # A build is for dtypes and numbers of axes, so this one serves images of every size.
        pixel = await gpu.empty((1, 1), "u4")
        await convolve.build(pixel, weights["blur"], pixel, local=GROUP)
        filters = cls(gpu, weights)
        # A driver may compile again at the first launch. Pay for that before the first request.
        await filters.apply("blur", np.zeros((1, 1, 4), "u1"))
        return filters

    def largest(self) -> tuple[int, int]:
        """The greatest width and height that the device's grid of groups covers."""
        across, down, _ = self.gpu.info.limits.max_groups
        return across * GROUP[0], down * GROUP[1]

    async def apply(self, name: str, pixels: np.ndarray) -> np.ndarray:
        """Filters an RGBA image of shape (height, width, 4)."""
        height, width, _ = pixels.shape
        # If this call is cancelled, the stream withdraws what the device has not been given yet.
        async with self.gpu.stream():
            source = (await self.gpu.array(pixels)).view("u4").reshape((height, width))
            target = await self.gpu.empty(source.shape, "u4")
            convolve((width, height), source, self.weights[name], target, local=GROUP)
            return (await target.view("u1").read()).reshape(pixels.shape)


def reference(name: str, pixels: np.ndarray) -> np.ndarray:
    """The same filter in NumPy, to check against."""
    padded = np.pad(pixels[..., :3].astype("i4"), ((2, 2), (2, 2), (0, 0)), mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), axis=(0, 1))
    colour = (np.einsum("yxcji,ji->yxc", windows, WEIGHTS[name]) + 128) >> 8
    return np.dstack([colour.clip(0, 255).astype("u1"), pixels[..., 3]])
