"""Finds devices and picks one. All of it blocks, so the runtime calls it on a thread."""

import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.registry import BACKENDS, USUAL, descriptor_of
from aiogpu._backends.seam import Backend
from aiogpu._errors import ArgumentError, DeviceNotFoundError, Error

_lock = threading.Lock()  # loaders are not safe to start from two threads
_loaded_in: int | None = None


@dataclass
class Discovery:
    devices: list[DeviceInfo] = field(default_factory=list)  # best first
    problems: dict[str, str] = field(default_factory=dict)  # what a backend lacks, and the cure


def discover(backends: Iterable[str] = USUAL) -> Discovery:
    global _loaded_in
    if _loaded_in not in (None, os.getpid()):
        raise Error(
            "GPU drivers were loaded before this process was forked, and they don't survive a "
            "fork. Start processes with the 'spawn' method, or fork before using aiogpu"
        )
    _loaded_in = os.getpid()
    found = Discovery()
    with _lock:
        for backend in map(descriptor_of, backends):
            try:
                listed = backend.list_devices()
            except (Error, ImportError, OSError) as error:
                found.problems[backend.name] = f"{error}; {backend.cure()}"
                continue
            # A driver that is registered twice lists its devices twice.
            unique = {(info.uuid, info.driver): info for info in reversed(listed)}
            found.devices += [info for info in listed if unique[info.uuid, info.driver] is info]
            if problem := backend.problem(listed):
                found.problems[backend.name] = problem
            elif not listed:
                found.problems[backend.name] = f"no driver lists a device; {backend.cure()}"
    found.devices.sort(key=rank)
    return found


def select(selector: object) -> DeviceInfo:
    """Takes what `check_selector` does."""
    if not (selector is None or isinstance(selector, str | DeviceInfo)):
        return _device_of(selector)
    origin = ""
    if selector is None and os.environ.get("AIOGPU_DEVICE", "").strip():
        selector, origin = os.environ["AIOGPU_DEVICE"], " (from AIOGPU_DEVICE)"
    if isinstance(selector, DeviceInfo):
        listed = discover(BACKENDS.keys() & {selector.backend}).devices
        matches = [info for info in listed if info == selector]
        selector = f"{selector.backend}:{selector.uuid}"
    else:
        matches = _matches((selector or "").strip().lower())
    if matches:
        return matches[0]
    named = (selector or "").partition(":")[0].strip().lower()
    found = discover(name for name in BACKENDS if name in USUAL or name == named)
    lines = [f"no device matches {selector!r}{origin}." if selector else "no device was found."]
    if found.devices:
        examples = [*BACKENDS, f"{USUAL[-1]}:1", f"{USUAL[0]}:nvidia"]
        lines.append(f"A selector is {', '.join(map(repr, examples))} or a UUID.")
        lines.append("Found:")
        lines += [f"  {name}  {info.name} ({info.kind})" for name, info in labelled(found.devices)]
    lines += [f"{name}: {why}." for name, why in found.problems.items()]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        lines.append(f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}.")
    raise DeviceNotFoundError("\n".join(lines))


def check_selector(selector: object) -> None:
    if not (selector is None or isinstance(selector, str | DeviceInfo) or is_context(selector)):
        example = f"{USUAL[-1]}:0"
        raise ArgumentError(
            f"a selector is a string such as {example!r} or a DeviceInfo, not {selector!r}. "
            "A pyopencl.Context is taken too"
        )


def is_context(selector: object) -> bool:
    return any(each.is_context(selector) for each in BACKENDS.values())


def labelled(devices: list[DeviceInfo]) -> list[tuple[str, DeviceInfo]]:
    """Each device with the short selector that picks it."""
    counts = dict.fromkeys(BACKENDS, 0)
    labels = []
    for info in devices:
        labels.append((f"{info.backend}:{counts[info.backend]}", info))
        counts[info.backend] += 1
    return labels


def open_backend(info: DeviceInfo, context: object = None) -> Backend:
    return descriptor_of(info.backend).open(info, context)


def rank(info: DeviceInfo) -> tuple[int, bool, int]:
    kind = ("gpu", "other", "cpu").index(info.kind)
    return kind, not info._discrete, list(BACKENDS).index(info.backend)


def _device_of(context: object) -> DeviceInfo:
    backend = next(each for each in BACKENDS.values() if each.is_context(context))
    for info in discover((backend.name,)).devices:
        if backend.is_device_of(info, context):
            return info
    raise DeviceNotFoundError(
        "this context's device is not one that `aiogpu devices` lists. It must be a whole device, "
        "not a part of one, and have a compiler"
    )


def _matches(selector: str) -> list[DeviceInfo]:
    backend, _, which = selector.partition(":")
    if backend not in BACKENDS:
        devices = discover().devices
        return [info for info in devices if info.uuid == selector.removeprefix("gpu-")] or (
            [] if selector else devices
        )
    devices = discover((backend,)).devices
    which = which.strip()
    if which.isdecimal():
        return devices[int(which) :][:1] if len(which) < 10 else []
    return [
        info
        for info in devices
        if which.removeprefix("gpu-") == info.uuid
        or which == info.kind
        or which in f"{info.name} {info._vendor} {info.driver}".lower()
    ]
