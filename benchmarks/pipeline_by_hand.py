"""The overlap that the OpenCL driver gives by hand: pinned memory, three queues and events."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

import aiogpu
from benchmarks import mixing
from benchmarks.twins import opencl_context

Check = Callable[[int, np.ndarray, bool], None]  # a frame's number, the frame, and whether in full


class ByHand:
    def __init__(self, info: aiogpu.DeviceInfo, inputs: list[np.ndarray], depth: int) -> None:
        cl, context = opencl_context(info)
        self._cl, self._depth, like = cl, depth, inputs[0]
        self._queues = [cl.CommandQueue(context) for _ in range(3)]
        self._kernel = cl.Kernel(cl.Program(context, mixing.OPENCL).build(), "mix_words")
        self._kernel.set_scalar_arg_dtypes([None, None, np.uint32, np.uint32])

        def buffer(flags: int = cl.mem_flags.READ_WRITE) -> Any:
            return cl.Buffer(context, flags, like.nbytes)

        def pinned() -> np.ndarray:
            memory = buffer(cl.mem_flags.ALLOC_HOST_PTR)
            flags = cl.map_flags.READ | cl.map_flags.WRITE
            return cl.enqueue_map_buffer(self._queues[0], memory, flags, 0, like.shape, "u4")[0]

        self._slots = [(buffer(), buffer(), pinned()) for _ in range(depth + 1)]
        self._inputs = [pinned() for _ in inputs]
        for own, frame in zip(self._inputs, inputs, strict=True):
            own[:] = frame

    def rate(self, rounds: int, seconds: float, check: Check) -> float:
        """Frames a second, with filling and draining counted in. It blocks, to lose no time."""
        under_way = deque[list[Any]]()
        start, begun, ended = time.perf_counter(), 0, 0

        def top_up() -> None:
            nonlocal begun
            while len(under_way) < self._depth and (
                begun < len(self._slots) or time.perf_counter() < start + seconds
            ):
                under_way.append(self._enqueue(begun, rounds))
                begun += 1

        top_up()
        while under_way:
            under_way[0][-1].wait()
            under_way.popleft()
            top_up()
            check(ended, out := self._slots[ended % len(self._slots)][2], False)
            ended += 1
        elapsed = time.perf_counter() - start
        check(ended - 1, out, True)
        return ended / elapsed

    def _enqueue(self, index: int, rounds: int) -> list[Any]:
        """The slot's last frame has been downloaded, so only this one's stages need events."""
        copy, (up, compute, down) = self._cl.enqueue_copy, self._queues
        x, y, out = self._slots[index % len(self._slots)]
        upload = copy(up, x, self._inputs[index % len(self._inputs)], is_blocking=False)
        up.flush()
        sizes = (out.size,), (mixing.LOCAL,)
        launch = self._kernel(compute, *sizes, x, y, mixing.FACTOR, rounds, wait_for=[upload])
        compute.flush()
        download = copy(down, out, y, is_blocking=False, wait_for=[launch])
        down.flush()
        return [upload, download]  # dropping a copy's event would wait for it
