"""Edge detection on a device: an upload, three launches and a download for each frame."""

from pathlib import Path

import numpy as np

import aiogpu

HERE = Path(__file__).parent
PROGRAMS = {"opencl": "edges.cl", "cuda": "edges.cu"}  # Vulkan has a file for each kernel


class Detector:
    """Any number of tasks may call one detector at once. Their launches share submissions."""

    def __init__(self, gpu: aiogpu.Device) -> None:
        self.gpu = gpu
        # Nothing waits here: the builds run in other processes, and launches queue behind them.
        if gpu.backend in PROGRAMS:
            program = gpu.build(HERE / PROGRAMS[gpu.backend])
            self.grey, self.blur, self.sobel = program.grey, program.blur, program.sobel
        else:
            self.grey = gpu.build(HERE / "grey.comp").main
            self.blur = gpu.build(HERE / "blur.comp").main
            self.sobel = gpu.build(HERE / "sobel.comp").main

    async def __call__(self, rgba: np.ndarray) -> np.ndarray:
        """From uint8 pixels of shape (height, width, 4) to edge strengths from 0 to 255."""
        height, width, _ = rgba.shape
        size = (width, height)  # x comes first in a launch
        # With a stream of its own, a call that is cancelled takes its waiting work back.
        async with self.gpu.stream():
            pixels = await self.gpu.array(rgba)
            front = await self.gpu.empty((height, width), np.int32)
            back = await self.gpu.empty((height, width), np.int32)
            # These only queue work. The buffers that they share put them in order.
            self.grey(size, pixels.view(np.uint32), front, width, height)
            self.blur(size, front, back, width, height)
            self.sobel(size, back, front, width, height)
            return await front.read()
