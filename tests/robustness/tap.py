"""A tap between the real backends and the real drivers: it counts, refuses and stalls calls.

The device itself never misbehaves, so all of this is safe on a shared GPU.
"""

import ctypes
import gc
import re
import threading
import time
from collections import Counter

from aiogpu._backends.opencl import api as opencl
from aiogpu._backends.opencl import command_buffers
from aiogpu._backends.vulkan import api as vulkan
from aiogpu._backends.vulkan import context as vulkan_context

_STATUS = {"refused": {"cl": -6, "vk": -1}, "lost": {"cl": -9999, "vk": -4}}
_FULL = {"clCreateBuffer": -4, "vkAllocateMemory": -2}
_NEVER_FAILS = re.compile(
    "clRelease|clEnqueueUnmap|clGetExtensionFunction|vkCmd|vkDestroy|vkFree|vkUpdate"
    "|vkGetDeviceQueue|vkGetBufferMemoryRequirements"
)
_REPORTS_LOSS = re.compile(
    "cl|vkCreateDevice|vkQueueSubmit|vkGetFenceStatus|vkWaitForFences|vkDeviceWaitIdle|vkGetQuery"
)
_MAKES = re.compile("(?:clCreate|vkCreate|vkAllocate(?=Memory))(.*)")
_FREES = re.compile("(?:clRelease|vkDestroy|vkFree(?=Memory))(.*)")
_KINDS = {
    "SubBuffer": "Buffer",
    "MemObject": "Buffer",
    "ProgramWithBinary": "Program",
    "ComputePipelines": "Pipeline",
}
POLLS = ("clGetEventInfo", "vkGetFenceStatus")
WAITS = ("clWaitForEvents", "vkWaitForFences")
IDLES = ("clFinish", "vkDeviceWaitIdle")
FLUSHES = ("clFlush", "vkQueueSubmit")


def can_fail(name, how):
    return not _NEVER_FAILS.match(name) and (how == "refused" or bool(_REPORTS_LOSS.match(name)))


class Tap:
    """Sees every call of the devices that are opened after it is installed."""

    def __init__(self, monkeypatch):
        self._lock = threading.RLock()
        self._running = threading.Event()
        self._running.set()
        self._work_queues = set()
        self._sizes = {}
        self.live = Counter()  # driver objects, by kind
        self.room = None  # the bytes that may be allocated in all
        self.on_loop = set()  # what the main thread has called, but for waits that can't block:
        self._ended = None  # on the event that it has just seen ended
        self.reset()
        for owner in (opencl.Functions, vulkan.Functions):
            monkeypatch.setattr(owner, "__init__", self._claiming(owner.__init__))
            monkeypatch.setattr(owner, "_resolve", self._resolver(owner._resolve))
        extension = command_buffers.Extension
        monkeypatch.setattr(extension, "__init__", self._claiming(extension.__init__))
        find = self._resolver(extension.__getattr__)
        monkeypatch.setattr(extension, "__getattr__", _remembering(find))
        monkeypatch.setattr(vulkan_context, "lib", _Loader(vulkan_context.lib, self))

    def reset(self):
        self.calls = Counter()
        self.fired = self.lost = False
        self._fault = None

    def fail(self, name, occurrence, how):
        """Counting from now. "refused" fails that one call; "lost" fails all that follow too."""
        self._fault = (name, self.calls[name] + occurrence, how)

    def fail_next(self, names, how):
        self._fault = (names, None, how)

    def stall(self):
        """From now on, work seems never to end."""
        self._running.clear()

    def resume(self):
        self._running.set()

    @property
    def allocated(self):
        with self._lock:
            return sum(self._sizes.values())

    def objects(self):
        with self._lock:
            return {kind: count for kind, count in self.live.items() if count}

    def leaked(self):
        """What is left once the threads that free things have had ample time."""
        began = time.monotonic()
        while self.objects() and (waited := time.monotonic() - began) < 10:
            time.sleep(0.002)
            if waited > 0.02:
                gc.collect()
        return self.objects()

    def wrap(self, name, function):
        return lambda *arguments: self._call(name, function, arguments)

    def _resolver(self, resolve):
        def tapped(functions, name):
            function = resolve(functions, name)
            return self.wrap(name, function) if vars(functions).get("tap") is self else function

        return tapped

    def _claiming(self, initialise):
        """An earlier test's device may still be closing, and is none of this tap's business."""

        def claim(functions, *arguments, **keywords):
            functions.tap = self
            initialise(functions, *arguments, **keywords)

        return claim

    def _call(self, name, function, arguments):
        with self._lock:
            self.calls[name] += 1
            how = self._verdict(name)
            status = _STATUS[how][name[:2]] if how else self._shortage(name, arguments)
        on_loop = threading.current_thread() is threading.main_thread()
        if on_loop and (name != "clWaitForEvents" or _number(arguments[1]._obj) != self._ended):
            self.on_loop.add(name)
        if status:
            if how == "lost" and name in IDLES:
                function(*arguments)  # a lost device does come to rest
            return _refuse(name, arguments, status)
        if name == "clFlush":
            self._work_queues.add(_number(arguments[0]))
        if not self._running.is_set() and (answer := self._stalled(name, arguments)) is not None:
            return answer
        if freed := _FREES.match(name):
            # Before the call, since another thread may be given the same handle right after it.
            with self._lock:
                if name in ("clReleaseMemObject", "vkFreeMemory"):
                    self._sizes.pop(_number(arguments[name == "vkFreeMemory"]), None)
        result = function(*arguments)
        if name == "clGetEventInfo" and on_loop:
            self._ended = None if arguments[3]._obj.value else _number(arguments[0])
        with self._lock:
            if freed:
                self.live[_KINDS.get(freed[1], freed[1])] -= 1
            else:
                self._count(name, arguments, result)
        return result

    def _verdict(self, name):
        if self._fault is not None and not self.fired:
            wanted, occurrence, how = self._fault
            if (
                name in wanted
                if occurrence is None
                else (name, self.calls[name]) == self._fault[:2]
            ):
                self.fired, self.lost = True, how == "lost"
                return how
        return "lost" if self.lost and can_fail(name, "lost") else None

    def _shortage(self, name, arguments):
        if self.room is not None and name in _FULL:
            return _FULL[name] * (self.allocated + _size(name, arguments) > self.room)
        return 0

    def _stalled(self, name, arguments):
        if name == "clGetEventInfo":
            arguments[3]._obj.value = 1  # CL_RUNNING
            return 0
        if name == "vkGetFenceStatus":
            return 1  # VK_NOT_READY
        if name == "vkWaitForFences":
            return None if self._running.wait(min(arguments[4] * 1e-9, 60)) else 2  # VK_TIMEOUT
        if name in ("clWaitForEvents", "vkDeviceWaitIdle") or (
            name == "clFinish" and _number(arguments[0]) in self._work_queues
        ):
            self._running.wait()
        return None

    def _count(self, name, arguments, result):
        if not (result if name.startswith("clCreate") else not result) and name[:7] != "clEnque":
            return
        if made := _MAKES.match(name):
            self.live[_KINDS.get(made[1], made[1])] += 1
            if name in _FULL:
                handle = result if name == "clCreateBuffer" else arguments[3][0]
                self._sizes[_number(handle)] = _size(name, arguments)
            elif name == "clCreateCommandQueue":
                self._work_queues.discard(result)
        elif name == "clEnqueueMapBuffer":
            self.live["Mapping"] += bool(result)
        elif name == "clEnqueueUnmapMemObject":
            self.live["Mapping"] -= 1
        elif name.startswith("clEnqueue") and not result and arguments[-1] is not None:
            self.live["Event"] += 1


class _Loader:
    """The Vulkan loader, whose `vkCreateDevice` comes before any device's own functions."""

    def __init__(self, library, tap):
        self._library = library
        self.vkCreateDevice = tap.wrap("vkCreateDevice", library.vkCreateDevice)

    def __getattr__(self, name):
        return getattr(self._library, name)


def _remembering(find):
    def remember(owner, name):
        setattr(owner, name, function := find(owner, name))
        return function

    return remember


def _refuse(name, arguments, status):
    if name.startswith("clCreate") or name == "clEnqueueMapBuffer":
        arguments[-1]._obj.value = status
        return None
    return status


def _size(name, arguments):
    return arguments[2] if name == "clCreateBuffer" else arguments[1].allocationSize


def _number(handle):
    if isinstance(handle, ctypes.c_void_p):
        return handle.value
    return handle if isinstance(handle, int) else vulkan.number(handle)
