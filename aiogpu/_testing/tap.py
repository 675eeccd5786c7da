"""A tap between the real backends and the real drivers: it counts, refuses and stalls calls.

The device itself never misbehaves, so all of this is safe on a shared GPU.
"""

import contextlib
import ctypes
import gc
import re
import threading
import time
from collections import Counter
from typing import Any, Self

from aiogpu._testing.functions import Function, number, target_of, wrapped

_STATUS = {"refused": {"cl": -6, "vk": -1, "cu": 2}, "lost": {"cl": -9999, "vk": -4, "cu": 700}}
_FULL = {
    "clCreateBuffer": -4,
    "vkAllocateMemory": -2,
    "cuMemAllocFromPoolAsync": 2,
    "cuMemHostAlloc": 2,
}
_NEVER_FAILS = re.compile(
    "clRe(?:lease|tain)|clEnqueueUnmap|clGetExtensionFunction|vkCmd|vkDestroy|vkFree|vkUpdate"
    "|vkGetDeviceQueue|vkGet.*MemoryRequirements|vkGetBufferDeviceAddress|cu.*(?:Destroy|Free|Release|Unload)"
)
_REPORTS_LOSS = re.compile(
    "cl|cu|vkCreateDevice|vkQueueSubmit|vkGetFenceStatus|vkWaitForFences|vkDeviceWaitIdle"
    "|vkGetQuery"
)
_MAKES = re.compile("(?:clCreate|clRetain|vkCreate|vkAllocate(?=Memory))(.*)")
_FREES = re.compile("(?:clRelease|vkDestroy|vkFree(?=Memory))(.*)")
_KINDS = {
    "SubBuffer": "Buffer",
    "MemObject": "Buffer",
    "Image": "Buffer",
    "ProgramWithBinary": "Program",
    "ProgramWithSource": "Program",
    "ComputePipelines": "Pipeline",
}
# CUDA's names follow no rule. By kind: the function that makes one, and the one that frees it.
_CUDA_KINDS = {
    "Context": ("cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease"),
    "Stream": ("cuStreamCreateWithPriority", "cuStreamDestroy"),
    "Event": ("cuEventCreate", "cuEventDestroy"),
    "MemoryPool": ("cuMemPoolCreate", "cuMemPoolDestroy"),
    "Memory": ("cuMemAllocFromPoolAsync", "cuMemFreeAsync"),
    "HostMemory": ("cuMemHostAlloc", "cuMemFreeHost"),
    "Module": ("cuModuleLoadData", "cuModuleUnload"),
    "Graph": ("cuGraphCreate", "cuGraphDestroy"),
    "GraphExec": ("cuGraphInstantiateWithFlags", "cuGraphExecDestroy"),
}
_CUDA_MAKES = {makes: kind for kind, (makes, _) in _CUDA_KINDS.items()}
_CUDA_FREES = {frees: kind for kind, (_, frees) in _CUDA_KINDS.items()}


class Calls:
    """The drivers' functions, by what the runtime uses them for."""

    ALLOCATE = tuple(_FULL)
    LAUNCH = ("clEnqueueNDRangeKernel", "vkQueueSubmit", "cuLaunchKernel")
    FLUSH = ("clFlush", "vkQueueSubmit", "cuEventRecord")
    POLL = ("clGetEventInfo", "vkGetFenceStatus", "cuEventQuery")
    WAIT = ("clWaitForEvents", "vkWaitForFences", "cuEventSynchronize")
    IDLE = ("clFinish", "vkDeviceWaitIdle", "cuStreamSynchronize")
    CLOSE = ("clReleaseContext", "vkDestroyDevice", "cuDevicePrimaryCtxRelease")
    # When one of these fails, there is no telling any more what the device has finished.
    FATAL = (
        *POLL,
        *WAIT,
        *IDLE,
        "clFlush",
        "clEnqueueMarkerWithWaitList",
        "clEnqueueBarrierWithWaitList",
        "cuEventRecord",
    )


class Tap:
    """Sees every call of the devices that are opened inside its `with` block, on any thread.

    A fault is "refused", which fails one call for lack of memory, or "lost", which fails all that
    follow too.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running = threading.Event()
        self._running.set()
        self._work_queues: set[int] = set()
        self._sizes: dict[int, int] = {}
        self._stream_priorities: dict[int, int] = {}
        self._installed = contextlib.ExitStack()
        self.live: Counter[str] = Counter()  # driver objects, by kind
        self.room: int | None = None  # the bytes that may be allocated in all
        self.skipped: set[str] = set()  # functions with no result, which the driver is not given
        self.on_loop: set[str] = set()  # what the main thread has called
        self.reset()

    def __enter__(self) -> Self:
        self._installed.enter_context(wrapped(self._wrap))
        return self

    def __exit__(self, *error: object) -> None:
        self.resume()
        self._installed.close()

    def reset(self) -> None:
        """Forgets the calls and the fault."""
        self.calls: Counter[str] = Counter()
        self.priorities: list[int] = []  # of each CUDA launch's stream; the lower, the more urgent
        self.fired = self._lost = False
        self._fault: tuple[tuple[str, ...], int | None, str] | None = None

    def count(self, names: tuple[str, ...]) -> int:
        return sum(self.calls[name] for name in names)

    @staticmethod
    def can_fail(name: str, how: str) -> bool:
        return not _NEVER_FAILS.match(name) and bool(how == "refused" or _REPORTS_LOSS.match(name))

    def fail(self, name: str, occurrence: int, how: str) -> None:
        """Counting from now."""
        self._fault = ((name,), self.calls[name] + occurrence, how)

    def fail_next(self, names: tuple[str, ...], how: str) -> None:
        self._fault = (names, None, how)

    def stall(self) -> None:
        """From now on, work seems never to end."""
        self._running.clear()

    def resume(self) -> None:
        self._running.set()

    @property
    def allocated(self) -> int:
        with self._lock:
            return sum(self._sizes.values())

    def objects(self) -> dict[str, int]:
        with self._lock:
            return {kind: count for kind, count in self.live.items() if count}

    def leaked(self) -> dict[str, int]:
        """What is left once the threads that free things have had ample time."""
        began = time.monotonic()
        while self.objects() and (waited := time.monotonic() - began) < 10:
            time.sleep(0.002)
            if waited > 0.02:
                gc.collect()
        return self.objects()

    def _wrap(self, name: str, function: Function) -> Function:
        return lambda *arguments: self._call(name, function, arguments)

    def _call(self, name: str, function: Function, arguments: Any) -> Any:
        with self._lock:
            self.calls[name] += 1
            how = self._verdict(name)
            status = _STATUS[how][name[:2]] if how else self._shortage(name, arguments)
        if threading.current_thread() is threading.main_thread():
            self.on_loop.add(name)
        if status:
            # A lost device does come to rest. And with no context, nothing could really be freed.
            if (how == "lost" and name in Calls.IDLE) or name == "cuCtxSetCurrent":
                function(*arguments)
            return _refuse(name, arguments, status)
        if name in self.skipped:
            return None
        if name in ("clFlush", "cuEventRecord"):
            self._work_queues.add(number(arguments[name == "cuEventRecord"]))
        if not self._running.is_set() and (answer := self._stalled(name, arguments)) is not None:
            return answer
        if name.startswith("cu"):
            return self._call_cuda(name, function, arguments)
        if freed := _FREES.match(name):
            # Before the call, since another thread may be given the same handle right after it.
            with self._lock:
                if name in ("clReleaseMemObject", "vkFreeMemory"):
                    self._sizes.pop(number(arguments[name == "vkFreeMemory"]), None)
        result = function(*arguments)
        with self._lock:
            if freed:
                self.live[_KINDS.get(freed[1], freed[1])] -= 1
            else:
                self._note_made(name, arguments, result)
        return result

    def _call_cuda(self, name: str, function: Function, arguments: Any) -> Any:
        with self._lock:  # before the call, as above
            if name in ("cuMemFreeAsync", "cuMemFreeHost"):
                self._sizes.pop(int(arguments[0]), None)
            elif name == "cuStreamDestroy":
                self._work_queues.discard(int(arguments[0]))
        result = function(*arguments)
        is_player = not isinstance(result, tuple)
        with self._lock:
            if name in _CUDA_FREES:
                self.live[_CUDA_FREES[name]] -= 1
            elif not (result if is_player else result[0]):
                if name in _CUDA_MAKES:
                    self.live[_CUDA_MAKES[name]] += 1
                if name in _FULL:
                    self._sizes[int(result[1])] = _size(name, arguments)
                elif name == "cuStreamCreateWithPriority" and is_player:
                    stream = number(ctypes.c_void_p.from_address(arguments[0]))
                    self._stream_priorities[stream] = ctypes.c_int32(arguments[2]).value
                elif name == "cuLaunchKernel":
                    self.priorities.append(self._stream_priorities.get(arguments[8], 0))
        return result

    def _verdict(self, name: str) -> str | None:
        if self._fault is not None and not self.fired:
            names, occurrence, how = self._fault
            if name in names and occurrence in (None, self.calls[name]):
                self.fired, self._lost = True, how == "lost"
                return how
        return "lost" if self._lost and self.can_fail(name, "lost") else None

    def _shortage(self, name: str, arguments: Any) -> int:
        if self.room is not None and name in _FULL:
            return _FULL[name] * (self.allocated + _size(name, arguments) > self.room)
        return 0

    def _stalled(self, name: str, arguments: Any) -> int | None:
        if name == "clGetEventInfo":
            target_of(arguments[3]).value = 1  # CL_RUNNING
            return 0
        if name == "vkGetFenceStatus":
            return 1  # VK_NOT_READY
        if name == "cuEventQuery":
            return 600  # CUDA_ERROR_NOT_READY
        if name in ("vkDeviceWaitIdle", "cuEventSynchronize") or (
            name in Calls.IDLE and number(arguments[0]) in self._work_queues
        ):
            self._running.wait()
        return None

    def _note_made(self, name: str, arguments: Any, result: Any) -> None:
        if not (result if name.startswith("clCreate") else not result) and name[:7] != "clEnque":
            return
        if made := _MAKES.match(name):
            self.live[_KINDS.get(made[1], made[1])] += 1
            if name in _FULL:
                handle = result if name == "clCreateBuffer" else arguments[3][0]
                self._sizes[number(handle)] = _size(name, arguments)
            elif name == "clCreateCommandQueue":
                self._work_queues.discard(result)
        elif name == "clEnqueueMapBuffer":
            self.live["Mapping"] += bool(result)
        elif name == "clEnqueueUnmapMemObject":
            self.live["Mapping"] -= 1
        elif name.startswith("clEnqueue") and not result and arguments[-1]:
            self.live["Event"] += 1


def _refuse(name: str, arguments: Any, status: int) -> int | None:
    if name.startswith("clCreate") or name == "clEnqueueMapBuffer":
        target_of(arguments[-1]).value = status
        return None
    return status


def _size(name: str, arguments: Any) -> int:
    if name.startswith("cu"):
        return int(arguments[0])
    return int(arguments[2] if name == "clCreateBuffer" else arguments[1].allocationSize)
